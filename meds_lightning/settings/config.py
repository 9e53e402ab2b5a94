"""The `--data` arguments and YAML of `fit`, read without a model, a Trainer or Lightning."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, get_loader

from meds_lightning.errors import MissingPathError, SettingError, SettingWarning, warn_user
from meds_lightning.settings import arguments

T = TypeVar("T")

_CONFIG, _CLASS = ("-c", "--config"), "--data.class_path"
_NOISE = re.compile(
    "Does not validate against any|Subtypes:|Errors:|Given value type:|Expected a <class 'NoneType"
    "|Given value: (NestedArg|Namespace|OrderedDict|[{[])|Problem with given class_path"
)


def parse_data(
    args: Sequence[str],
    base: type[T],
    *,
    default: str | None = None,
    replace_classes: bool = False,
    parser: ArgumentParser | None = None,
) -> tuple[T, Namespace]:
    """The data that the arguments describe, and the parsed arguments.

    Args:
        args: `--config FILE`, `--data CLASS` and `--data.NAME VALUE`. Later ones win.
        base: What the class must be a subclass of.
        default: The class if none is named. By default `base`.
        replace_classes: Builds the default class, whichever the arguments name.
        parser: One that has a command's own options.
    """
    parser = parser or ArgumentParser()
    parser.exit_on_error = False
    parser.add_argument(*_CONFIG, help="A YAML file of `fit`. Only its data is read.")
    parser.add_argument("--seed_everything", type=bool | int, default=False, help="As for `fit`.")
    parser.add_subclass_arguments(base, "data", fail_untyped=False)
    words = ["--data", default or f"{base.__module__}.{base.__qualname__}"]
    for option, value in _expand(args):
        if option != _CLASS or not replace_classes:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            option = "--data" if option == _CLASS else option
            words.append(option if value is None else f"{option}={text}")
    try:
        config = parser.parse_args(words)
    except ArgumentError as error:
        raise SettingError(explain(error)) from error
    settings = config.data.get("init_args", Namespace())
    for path, content in read_configs(args).items():
        stray = [name for name in content if name in vars(settings)]
        if stray:
            warn_user(
                f"{path} has {stray[0]} at its top level, where it is ignored. If it is meant for "
                "the data, indent it under `data:` and `init_args:`.",
                SettingWarning,
            )
    if settings.get("seed", 0) is None and not isinstance(config.seed_everything, bool):
        settings["seed"] = config.seed_everything
    return parser.instantiate_classes(config).data, config


def named_classes(args: Sequence[str]) -> set[str]:
    """Every class that the arguments name for the data."""
    return {str(value) for option, value in _expand(args) if option == _CLASS}


def gives_data(args: Sequence[str]) -> bool:
    """Whether the arguments say anything of the data."""
    return any(re.match(r"--data($|[.=])(?!help)", option) for option, _ in _expand(args))


def data_keys(args: Sequence[str]) -> Iterator[str]:
    """The names of the data's arguments, as the words and their YAML files spell them."""
    for option, value in _expand(args):
        if isinstance(value, dict) and option == "--data":
            yield from map(str, value.get("init_args") or value)
        elif option.startswith("--data."):
            name = option.removeprefix("--data.").removeprefix("init_args.")
            yield re.split(r"[.=+]", name)[0]


def read_configs(args: Sequence[str]) -> dict[Path, dict[str, Any]]:
    """The content of each existing YAML file that the arguments name, or a refusal."""
    names = (value for option, value in _options(args) if option in _CONFIG and value)
    files = filter(os.path.isfile, map(os.path.expanduser, names))
    return {path: _read(path) for path in map(Path, files)}


def explain(error: BaseException) -> str:
    """jsonargparse's message, without its account of the types that it tried in vain."""
    text = str(error).replace("Expected a dot import path string:", "No such class is known:")
    text = re.sub("Expected a (config )?path but .* either not accessible or invalid", "", text)
    lines = (line.strip(" -") for line in text.splitlines())
    return " ".join(dict.fromkeys(line for line in lines if line and not _NOISE.match(line)))


def _options(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each config or `--data` option with its value, and any other word with None."""
    words = iter(args)
    for word in words:
        option, equals, value = word.partition("=")
        if option in (*_CONFIG, "--data", _CLASS):
            yield option, value if equals else next(words, "")
        else:
            yield word, None


def _expand(args: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """As `_options`, with each YAML file replaced by what it says of the data."""
    for option, value in _options(args):
        if option in _CONFIG:
            path = arguments.path("config", value)
            config = _read(path)
            section = config.get("fit")
            if isinstance(section, dict):
                config = section | config
            for name, setting in config.items():
                if name == "data":
                    yield from _data_options(setting, path.parent)
                elif name == "seed_everything" and setting is not None:
                    yield "--seed_everything", setting
                elif str(name).startswith("data."):
                    yield f"--{name}", "null" if setting is None else setting
        elif option == "--data":
            yield from _data_options(value, Path.cwd())
        else:
            yield option, value


def _data_options(data: Any, folder: Path) -> Iterator[tuple[str, Any]]:
    """A `data` section, or the file or class that stands for one, with the class set apart."""
    if isinstance(data, str) and data.endswith((".yaml", ".yml")):
        data = _read(folder / Path(data).expanduser())
    if isinstance(data, str):
        yield _CLASS, data
    elif isinstance(data, dict):
        if "class_path" in data:
            yield _CLASS, data.pop("class_path")
        if data:
            yield "--data", data
    elif data is not None:
        yield "--data", data


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
        _refuse_repeats(yaml.compose(text, yaml.SafeLoader), path, set())
        config = get_loader("yaml")(text)  # As `fit` reads numbers and dates.
    except OSError as error:
        raise MissingPathError(f"The config {path} cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        raise SettingError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise SettingError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise SettingError(f"{path} is not a config: it needs sections such as `data:`.")
    for section in (each for each in (config, config.get("fit")) if isinstance(each, dict)):
        for name in ("data", "model"):
            _refuse_slips(section.get(name), name, path)
    return config


def _refuse_slips(value: Any, where: str, path: Path) -> None:
    """A key beside `class_path` belongs under `init_args`. jsonargparse would not name it."""
    keys = list(value) if isinstance(value, dict) else []
    stray = [key for key in keys if key not in ("class_path", "init_args", "dict_kwargs")]
    if stray and len(stray) < len(keys):
        raise SettingError(
            f"{path} has {stray[0]} directly under {where}, beside class_path or init_args. "
            "Indent it under `init_args:`."
        )
    if where == "model":  # A model may take any mapping.
        return
    children = dict(enumerate(value)) if isinstance(value, list) else value
    if isinstance(children, dict):
        for key, child in children.items():
            _refuse_slips(child, f"{where}.{key}", path)


def _refuse_repeats(node: yaml.Node | None, path: Path, visited: set[yaml.Node]) -> None:
    """PyYAML would keep the last of two equal keys, and say nothing."""
    if not isinstance(node, yaml.CollectionNode) or node in visited:
        return
    visited.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [value for _, value in node.value]
        names = []
        for key, _ in node.value:
            if key.value in names and key.value != "<<":
                raise SettingError(
                    f"{path} gives {key.value} a second time, in line {key.start_mark.line + 1}. "
                    "Keep one of the two."
                )
            names.append(key.value)
    for child in children:
        _refuse_repeats(child, path, visited)
