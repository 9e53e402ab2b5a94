"""The `--data` arguments and YAML of `fit`, read without a model, a Trainer or Lightning."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from meds_lightning import arguments
from meds_lightning.errors import MissingPathError, SettingError

T = TypeVar("T")


def parse_data(
    args: Sequence[str],
    base: type[T],
    *,
    default: str | None = None,
    rename: Callable[[str], str] = str,
    parser: ArgumentParser | None = None,
) -> tuple[T, Namespace]:
    """The data that the arguments describe, and the parsed arguments.

    Args:
        args: `--config FILE`, `--data CLASS` and `--data.NAME VALUE`. Later ones win.
        base: What the class must be a subclass of.
        default: The class if none is named. By default `base`.
        rename: Maps each class that is named to the one to use.
        parser: One that has a command's own options.
    """
    parser = parser or ArgumentParser(exit_on_error=False)
    parser.add_argument("-c", "--config", help="A YAML file of `fit`. Only its data is read.")
    parser.add_argument("--seed_everything", type=bool | int, default=False, help="As for `fit`.")
    parser.add_subclass_arguments(base, "data", fail_untyped=False)
    first = rename(default or f"{base.__module__}.{base.__qualname__}")
    try:
        config = parser.parse_args(["--data", first, *_expand(args, rename)])
    except ArgumentError as error:
        raise SettingError(str(error)) from error
    settings = config.data.get("init_args", {})
    if settings.get("seed", 0) is None and not isinstance(config.seed_everything, bool):
        settings["seed"] = config.seed_everything
    return parser.instantiate_classes(config).data, config


def _expand(args: Sequence[str], rename: Callable[[str], str]) -> Iterator[str]:
    """The arguments, with each YAML file replaced by what it says of the data."""
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option not in ("-c", "--config", "--data"):
            yield word
            continue
        value = value if equals else next(words, "")
        config: dict[str, Any] = _read(value) if option != "--data" else {"data": value}
        if "data" not in config and option != "--data":
            config = config.get("fit", config)
        for name in ("data", "seed_everything"):
            if (setting := config.get(name)) is not None:
                setting = _renamed(setting, rename) if name == "data" else setting
                text = setting if isinstance(setting, str) else json.dumps(setting, default=str)
                yield f"--{name}={text}"


def _renamed(data: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(data, str) and data.endswith((".yaml", ".yml")):
        data = _read(data)
    if isinstance(data, dict) and "class_path" in data:
        return data | {"class_path": rename(data["class_path"])}
    return rename(data) if isinstance(data, str) else data


def _read(name: str) -> dict[str, Any]:
    path = arguments.path("config", name)
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise MissingPathError(f"The config {path} cannot be read ({error.strerror}).") from error
    except yaml.YAMLError as error:
        raise SettingError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise SettingError(f"{path} is not a config: it needs a `data:` section, as for `fit`.")
    return config
