"""A page of HTML that needs nothing else, for `inspect` and `evaluate`."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from meds_lightning.cache import Access, check_replaceable, opens_with, write_atomically
from meds_lightning.errors import SettingError
from meds_lightning.inspection import plots
from meds_lightning.inspection.wording import cell, escaped
from meds_lightning.settings.arguments import import_extra


@dataclass(frozen=True)
class HtmlPage:
    """The page of one command."""

    command: str
    package: str
    """The one that has the template, `page.html.jinja`."""
    what: str
    """What a message calls a page that this command wrote before."""

    def check_target(self, path: Path) -> None:
        """Refuse now, before the slow part, whatever would keep the page from being written."""
        for module in ("jinja2", "matplotlib"):
            import_extra(module, "report")
        if path.suffix.lower() not in (".html", ".htm"):
            raise SettingError(f"--html {path} is not valid: use a file name that ends in .html.")
        opening = f"<!doctype html>\n<!-- meds-lightning {self.command} -->"
        check_replaceable("--html", path, self.what, partial(opens_with, opening))

    def write(self, path: Path, access: Access, **values: Any) -> None:
        """Fill the template with these values, whose text is escaped."""
        jinja2 = import_extra("jinja2", "report")
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.globals |= {"cell": cell, "escaped": escaped, "color": plots.color}
        template = (files(self.package) / "page.html.jinja").read_text("utf-8")
        content = environment.from_string(template).render(**values)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content.encode(), access)
        except OSError as error:
            raise SettingError(
                f"--html {path} cannot be written ({error.strerror}). Choose another place."
            ) from error


def plain_style() -> AbstractContextManager[None]:
    """Draw plots within this. A user's matplotlibrc could ask for LaTeX, or for white text."""
    return import_extra("matplotlib.style", "report").context(["default", {"svg.hashsalt": "0"}])
