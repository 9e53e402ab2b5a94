"""The public names and signatures as a stub. To pin a release: `python -m tests.stored.api`."""

import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path

RELEASED = Path(__file__).parent / "api.txt"
MODULES = ("", ".errors", ".generation", ".models", ".signals", ".trajectories")
PROTOCOLS = ("__init__", "__len__", "__iter__", "__getitem__", "__setitem__", "__contains__")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("meds_lightning")


def function(name, value):
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(inspect.Signature(bare)).replace("<factory>", "...")
    return f"def {name}{text}: ..."


def members(cls):
    """Those that the class or one of our own bases defines."""
    ours = [vars(base) for base in cls.__mro__ if is_ours(base)]
    names = {name for found in ours for name in [*found, *found.get("__annotations__", ())]}
    for name in sorted(n for n in names if not n.startswith("_") or n in PROTOCOLS):
        value = getattr(cls, name, None)
        is_method = callable(value) and not isinstance(value, property | cached_property)
        yield function(name, value) if is_method else f"{name}: object"


def definition(name, value):
    if not inspect.isclass(value):
        return [function(name, value)]
    # As members, since a checker takes any change to the list of bases for a break.
    bases = {base.__name__ for base in value.__mro__[1:] if not is_ours(base) or is_public(base)}
    kinds = (f"is_a_{base}: object" for base in sorted(bases - {"ABC", "Generic"}))
    return [f"class {name}:", *(f"    {line}" for line in [*kinds, *members(value)])]


def public_names(suffix):
    module = import_module(f"meds_lightning{suffix}")
    own = [name for name, value in vars(module).items() if is_ours(value)]
    names = getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]
    return {name: getattr(module, name) for name in sorted(names)}


def is_public(cls):
    return any(cls in public_names(suffix).values() for suffix in MODULES)


def stub():
    """A class for each module, which holds its names."""
    lines = []
    for suffix in MODULES:
        lines.append(f"class meds_lightning{suffix.replace('.', '_')}:")
        for name, value in public_names(suffix).items():
            lines += [f"    {line}" for line in definition(name, value)]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    RELEASED.write_text(stub())
