"""Writes the page of the Python API, from the package as it is built. It needs Lightning too."""

import enum
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import fulmen
import lightning.pytorch
from reference_pages import ROOT, prose, publish, table

INTRO = """# The Python API

All that `import fulmen` gives. [Running a Lightning program](../lightning.md) shows how to use it, and
[a table](lightning-table.md) has each of Lightning's arguments and hooks.
`scripts/reference` makes this page from the package.
"""
# Members that Lightning lacks, and that are meant for users.
OWN = {"is_stand_in", "on_rank_zero", "set_loss_weight"}
OPTIONS = (ROOT / "docs/reference/options.md").read_text()
MODULES = {
    fulmen: [name for name in fulmen.__all__ if not inspect.ismodule(getattr(fulmen, name))],
    fulmen.callbacks: [name for name in fulmen.callbacks.__all__ if name != "Callback"],
    fulmen.loggers: ["Logger", "CSVLogger", "MLFlowLogger", "SVGLogger", "TensorBoardLogger"],
    fulmen.utilities: ["grad_norm", "rank_zero_info", "rank_zero_warn"],
}


def call(name: str, function: Any) -> str:
    try:
        signature = inspect.signature(function)
    except ValueError:  # An exception has none.
        return name
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return name + re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))


def own_doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def members(kind: type, theirs: type | None) -> Iterator[str]:
    """Those that it has beyond the hooks and torch.nn.Module's."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("fulmen")]
    if kind is not fulmen.Callback and fulmen.Callback in bases:
        bases.remove(fulmen.Callback)
    found = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    rows, plain = [], []
    for name, member in found.items():
        if name.startswith("_") or not (name in OWN or hasattr(theirs, name)):
            continue
        is_function = inspect.isfunction(member) or isinstance(member, classmethod)
        if (
            (is_function or isinstance(member, property))
            and own_doc(member)
            and (name in OWN or not name.startswith("on_"))
        ):
            shown = call(name, getattr(kind, name)) if is_function else name
            rows.append([f"`{shown}`", prose(own_doc(member))])
        else:
            plain.append(f"`{name}`")
    if rows:
        yield "\n" + table(["Member", "Meaning"], rows)
    if plain:
        yield f"\nIt has these members as in Lightning: {', '.join(plain)}.\n"


def entry(name: str, thing: Any, theirs: Any) -> Iterator[str]:
    yield f"\n### {name}\n\n"
    if inspect.isclass(thing) and thing.__name__ != name:
        yield f"Another name for [{thing.__name__}](#{thing.__name__.lower()}).\n"
        return
    if not own_doc(thing):
        sys.exit(f"{name} has no docstring; give it one")
    if isinstance(thing, enum.EnumMeta):
        yield f"{own_doc(thing)} Values: {', '.join(f'`{value}`' for value in thing.__members__)}.\n"
        return
    yield f"`{call(name, thing)}`\n\n{own_doc(thing)}\n"
    if f"\n## {name}Options\n" in OPTIONS:
        yield f"\n[Its options](options.md#{name.lower()}options) say what the arguments mean.\n"
    if inspect.isclass(thing):
        yield from members(thing, theirs)


def parts() -> Iterator[str]:
    yield INTRO
    for module, names in MODULES.items():
        yield f"\n## {module.__name__}\n"
        part = module.__name__.partition(".")[2]
        theirs = getattr(lightning.pytorch, part) if part else lightning.pytorch
        for name in names:
            counterpart = lightning.pytorch.tuner.Tuner if name == "Tuner" else getattr(theirs, name, None)
            yield from entry(name, getattr(module, name), counterpart)


if __name__ == "__main__":
    publish("python.md", "".join(parts()))
