"""Holds the source to the folder rules in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# From the bottom up. A folder may include its own files and those of lower levels.
LEVELS = [
    "core",
    "formats",
    "launch",
    "transport",
    "comm",
    "data devices optim",
    "graph parallel",
    "recompute",
    "exported",
    "metrics runs",
    "checkpoint",
    "step",
    "trainer",
]
LEVEL = {folder: level for level, folders in enumerate(LEVELS) for folder in folders.split()}
# Public headers keep their paths when their sources move.
PUBLIC_LEVEL = LEVEL | {"distributed": LEVEL["comm"]}
# These use the public API, as a user's code would, and the helpers in core.
CLIENTS = {"arrow", "c", "callbacks", "cli", "config", "images", "loggers", "mlflow", "solver", "tuner"}
# What they may include besides: whole folders, or single files.
EXCEPTIONS = {
    "c": ("config/", "solver/"),
    # A sweep starts and watches processes.
    "cli": ("config/", "launch/"),
    # The public API does not say which kind of model a file holds, or which of its tensors sets its type.
    "config": ("exported/archive.h", "exported/retarget.h"),
    "solver": ("config/",),
    # The public API cannot put a model back as it was before a trial.
    "tuner": ("checkpoint/module_state.h", "formats/pickler.h", "optim/parameters.h"),
}
HIDDEN = re.compile(r'"|<(CLI/|arrow/|caffe2/|curl/|nlohmann/|parquet/|yaml-cpp/|torch/csrc/distributed/)')
MOST_SOURCES = 12


def includes(file: Path) -> list[str]:
    return re.findall(r'^#include ([<"][^>"]*[>"])', file.read_text(), re.M)


def points_down(folder: str, target: str, level: dict[str, int]) -> bool:
    return target == folder or level.get(target, len(LEVELS)) < level.get(folder, 0)


def source_may_include(folder: str, include: str) -> bool:
    if include.startswith("<fulmen/"):
        return folder != "core" or include.startswith("<fulmen/core/")
    if include.startswith("<") or include.strip('"').startswith(EXCEPTIONS.get(folder, ())):
        return True
    target = include[1:].partition("/")[0]
    return target in (folder, "core") if folder in CLIENTS else points_down(folder, target, LEVEL)


def header_may_include(folder: str, include: str) -> bool:
    if target := re.match(r"<fulmen/(\w+)[/.]", include):
        return folder in CLIENTS or points_down(folder, target[1], PUBLIC_LEVEL)
    return not HIDDEN.match(include)


def find_cycle(files: list[Path], prefix: str) -> list[str]:
    """A circle of includes that start with `prefix`. A .cpp and its .h count as one file."""
    order: TopologicalSorter[str] = TopologicalSorter()
    for file in files:
        used = {Path(include[1:-1]).stem for include in includes(file) if include.startswith(prefix)}
        order.add(file.stem, *sorted(used - {file.stem}))
    try:
        order.prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def faults(folder: Path, public: bool) -> Iterator[str]:
    name, shown = folder.name, folder.relative_to(ROOT)
    files = sorted([*folder.glob("*.h"), *folder.glob("*.cpp")])
    if files and name not in CLIENTS and name not in (PUBLIC_LEVEL if public else LEVEL):
        yield f"{shown} has no level; give it one in {Path(__file__).name}"
        return
    may_include = header_may_include if public else source_may_include
    for file in files:
        for include in includes(file):
            if not may_include(name, include):
                yield f"{shown / file.name} may not include {include}"
    sources = sum(file.suffix == ".cpp" for file in files)
    if sources > MOST_SOURCES and name != "callbacks":
        yield f"{shown} has {sources} .cpp files; split it, as the most is {MOST_SOURCES}"
    if cycle := find_cycle(files, f"<fulmen/{name}/" if public else f'"{name}/'):
        yield f"{shown} has includes in a circle: {' -> '.join(cycle)}"


if __name__ == "__main__":
    found = [
        fault
        for base, public in ((ROOT / "src", False), (ROOT / "include/fulmen", True))
        for folder in sorted(base.iterdir())
        for fault in faults(folder, public)
    ]
    sys.exit("\n".join(found) or 0)
