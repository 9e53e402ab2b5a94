"""Finding runs by their names. A pattern is literal text, apart from its placeholders."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import polars as pl

from meds_lightning.errors import DataError, MissingPathError, SettingError

_PLACEHOLDER = re.compile(r"\{([A-Za-z]\w*)(?::([1-9]\d*))?\}", re.ASCII)
_TAKEN = ("subject_id", "split", "window_start", "file", "n_times", "repetition_time")
"""The columns that stand beside those of the placeholders."""


class Run(NamedTuple):
    subject: str
    name: str
    """The value of the one placeholder besides `{subject}` or, of several, `session-1/run-2`."""
    path: Path
    values: tuple[str, ...] = ()
    """For each of the pattern's `names`."""


@dataclass(frozen=True)
class RunPattern:
    """A relative path with `{subject}` and other names. `{subject:6}` is exactly six characters."""

    text: str

    @classmethod
    def checked(cls, value: object) -> "RunPattern":
        text = value.as_posix() if isinstance(value, Path) else value
        names = {name for name, _ in _PLACEHOLDER.findall(text)} if isinstance(text, str) else ()
        if not isinstance(text, str) or "subject" not in names or text.startswith(("/", "~/")):
            raise SettingError(
                f"pattern={value!r} is not valid: use a path below data_dir with {{subject}} and, "
                "if subjects have several runs, other names, such as 'sub-{subject}/run-{run}.npy'."
            )
        taken = [name for name in _TAKEN if name in names]
        if taken:
            raise SettingError(
                f"pattern={value!r} is not valid: {taken[0]!r} is the name of one of our own "
                "columns. Call that placeholder something else."
            )
        return cls(str(PurePosixPath(text)))

    @cached_property
    def names(self) -> dict[str, str]:
        """The placeholders besides `{subject}`, with their BIDS keys: `ses` in `ses-{session}`."""
        found = [name for name, _ in _PLACEHOLDER.findall(self.text) if name != "subject"]
        keys = {name: key for key, name in re.findall(r"([a-z]+)-\{(\w+)", self.text)}
        return {name: keys.get(name, name) for name in found}

    def find(self, root: Path, is_table: Callable[[Path], bool] = lambda _: False) -> list[Run]:
        """The runs below `root`, by subject and then by name. A table about them is no run."""
        if not root.is_dir():
            raise MissingPathError(f"data_dir is {root}, which is not a folder. Check the path.")
        paths = filterfalse(is_table, self._walk(root, root, 1))
        runs = sorted(self._parse(path, root) for path in paths)
        if not runs:
            name = _example(root)
            example = f" It holds {name!r}, for one." if name else ""
            raise DataError(
                f"No file in {root} matches pattern={self.text!r}.{example} A pattern is the whole "
                "path below data_dir, and is literal text apart from names such as {subject}."
            )
        return runs

    def identify(self, runs: Sequence[Run]) -> pl.DataFrame:
        """`subject_id` and the placeholders of each run. Without a `{run}`, `run` is its name."""
        columns = {"subject_id": [run.subject for run in runs]}
        columns |= {name: [run.values[at] for run in runs] for at, name in enumerate(self.names)}
        columns.setdefault("run", [run.name for run in runs])
        return pl.DataFrame(columns)

    def _walk(self, root: Path, folder: Path, depth: int) -> Iterator[Path]:
        """Enters only the folders that match: imaging studies keep thousands of other files."""
        parts = self.text.split("/")
        part = parts[depth - 1]
        so_far = _compile("/".join(parts[:depth]))
        try:
            paths = [folder / part]
            if _PLACEHOLDER.search(part):
                paths = [p for p in folder.iterdir() if p.name[0] != "." or part[0] == "."]
            paths = [p for p in paths if so_far.fullmatch(p.relative_to(root).as_posix())]
            broken = [path for path in paths if path.is_symlink() and not path.exists()]
            paths = list(filter(Path.is_file if depth == len(parts) else Path.is_dir, paths))
        except OSError as error:
            raise DataError(f"{folder} cannot be listed ({error.strerror}). Check it.") from error
        if broken:
            raise MissingPathError(f"{broken[0]} is a link to nothing. Restore it or remove it.")
        for path in paths:
            yield from [path] if depth == len(parts) else self._walk(root, path, depth + 1)

    def _parse(self, path: Path, root: Path) -> Run:
        name = path.relative_to(root).as_posix()
        longest, shortest = (_compile(self.text, lazy).fullmatch(name) for lazy in (False, True))
        assert longest
        assert shortest
        # A guess here could make two subjects of one person, and put them in two splits.
        for key in ("subject", *self.names):
            if longest[key] != shortest[key]:
                raise DataError(
                    f"By pattern={self.text!r}, the {key} of {path} is {longest[key]!r} or "
                    f"{shortest[key]!r}. Spell out more of the name, or give the number of "
                    f"characters, as in {{{key}:6}}."
                )
        values = tuple(longest[key] for key in self.names)
        parts = values if len(values) == 1 else (f"{key}-{longest[key]}" for key in self.names)
        return Run(longest["subject"], "/".join(parts), path, values)


def _compile(text: str, lazy: bool = False) -> re.Pattern[str]:
    pieces = _PLACEHOLDER.split(text)
    expression = re.escape(pieces[0])
    seen = set()
    for name, width, literal in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        count = f"{{{width}}}" if width else "+?" if lazy else "+"
        expression += f"(?P={name})" if name in seen else f"(?P<{name}>[^/]{count})"
        expression += re.escape(literal)
        seen.add(name)
    return re.compile(expression)


def _example(root: Path) -> str | None:
    names = (path.relative_to(root).as_posix() for path in root.rglob("*.*") if path.is_file())
    return next((name for name in names if "/." not in f"/{name}"), None)
