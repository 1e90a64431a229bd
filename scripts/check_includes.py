"""Holds the source to the folder rules in docs/contributing/architecture.md."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The layers from the top down, and in each its folders from the top down. "." has a layer's own files.
LAYERS = {
    "frontends": "command python fortran c/parts c solver cli sweep recipe/data recipe/model config",
    "plugins": ". callbacks loggers mlflow object_store tuner",
    "train": "loop step checkpoint metrics runs optim .",
    "data": "images netcdf tables loaders",
    "compute": "capture exported recompute kernels/vectorized kernels devices runtimes",
    "distributed": "parallel comm transport launch",
    "base": "formats core",
}
FOLDERS = [str(Path(layer, name)) for layer, names in LAYERS.items() for name in names.split()]
CORE = "base/core"
# These use the public API, as a user's code would, and the helpers in core.
CLIENTS = ("frontends", "plugins", "data/images", "data/netcdf", "data/tables")
# What they may include besides: whole folders, or single files.
EXCEPTIONS = {
    "frontends/command": (
        "frontends/",
        # It reads the files that runs and exports leave.
        "base/formats/json.h",
        "compute/capture/",
        "compute/exported/archive.h",
        "compute/exported/program.h",
        "plugins/loggers/csv_text.h",
        "train/runs/",
    ),
    # It hands Python's optimizers to the fused kernels, and Python's own loading the left-out weights.
    "frontends/python": (
        "frontends/",
        "distributed/launch/rerun.h",
        "train/checkpoint/base_weights.h",
        "train/checkpoint/module_state.h",
        "train/optim/fused_step.h",
        "train/runs/remote_store.h",
    ),
    "frontends/c/parts": ("frontends/",),
    "frontends/c": ("frontends/", "compute/runtimes/shared_library.h", "train/runs/remote_store.h"),
    "frontends/solver": ("frontends/",),
    "frontends/cli": ("frontends/",),
    # A config within a run's folder names that run, and one without a seed takes its run's.
    "frontends/config": ("train/checkpoint/run_choice.h", "train/runs/manifest.h"),
    # A sweep starts and watches processes.
    "frontends/sweep": ("frontends/", "distributed/launch/"),
    "frontends/recipe/data": ("frontends/", "data/loaders/tokens.h", "data/loaders/windows.h"),
    # The public API does not say what a model's loss is a mean of, and cannot run a model without a trace.
    "frontends/recipe/model": (
        "frontends/",
        "base/formats/json.h",
        "compute/capture/",
        "compute/exported/",
        "compute/recompute/side_effects.h",
    ),
    # The Trainer declares its defaults, and cannot name them from below.
    "plugins": ("train/loop/trainer_state.h",),
    "plugins/object_store": ("data/tables/arrow_results.h", "train/runs/remote_store.h"),
    # The public API cannot put a model back as it was before a trial.
    "plugins/tuner": (
        "base/formats/pickler.h",
        "train/checkpoint/module_state.h",
        "train/optim/parameters.h",
    ),
}
# A public header keeps its path when its source moves. Its folder is found by name, or else here.
PUBLIC_FOLDERS = {Path(folder).name: folder for folder in FOLDERS} | {
    "arrow": "data/tables",
    "data": "data/loaders",
    "distributed": "distributed/comm",
    "trainer": "train/loop",
}
HIDDEN = re.compile(
    r'"|<(CLI/|arrow/|caffe2/|curl/|netcdf\.h|nlohmann/|parquet/|yaml-cpp/|torch/csrc/distributed/)'
)


def includes(file: Path) -> list[str]:
    return re.findall(r'^#include ([<"][^>"]*[>"])', file.read_text(), re.M)


def points_down(folder: str, target: str | None) -> bool:
    return target in FOLDERS[FOLDERS.index(folder) :]


def source_may_include(folder: str, include: str) -> bool:
    if include.startswith("<fulmen/"):
        return folder != CORE or include.startswith("<fulmen/core/")
    if include.startswith("<") or include.endswith('.inc"'):  # CMake writes the latter.
        return True
    path = include.strip('"')
    target = str(Path(path).parent)
    is_open = target in (folder, CORE) or path.startswith(EXCEPTIONS.get(folder, ()))
    return points_down(folder, target) and (is_open or not folder.startswith(CLIENTS))


def header_may_include(folder: str, include: str) -> bool:
    if include == "<fulmen/fulmen.h>":
        return folder.startswith("frontends/")
    if target := re.match(r"<fulmen/(\w+)/", include):
        return points_down(folder, PUBLIC_FOLDERS.get(target[1]))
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


def faults(base: Path, name: str, public: bool) -> Iterator[str]:
    """Those of the files that lie directly in the folder `name` of `base`."""
    shown = (base / name).relative_to(ROOT)
    folder = PUBLIC_FOLDERS.get(name) if public else name
    if folder is None or folder not in FOLDERS:
        yield f"{shown} has no place among the layers; give it one in {Path(__file__).name}"
        return
    files = sorted([*(base / name).glob("*.h"), *(base / name).glob("*.cpp")])
    may_include = header_may_include if public else source_may_include
    for file in files:
        for include in includes(file):
            if not may_include(folder, include):
                yield f"{shown / file.name} may not include {include}"
    if cycle := find_cycle(files, f"<fulmen/{name}/" if public else f'"{name}/'):
        yield f"{shown} has includes in a circle: {' -> '.join(cycle)}"


def folders_with_code(base: Path) -> list[str]:
    files = [*base.rglob("*.h"), *base.rglob("*.cpp")]
    own = [file for file in files if "stand_ins" not in file.parts and file != base / "fulmen.h"]
    return sorted({str(file.parent.relative_to(base)) for file in own})


if __name__ == "__main__":
    found = [
        fault
        for base, public in ((ROOT / "src", False), (ROOT / "include/fulmen", True))
        for name in folders_with_code(base)
        for fault in faults(base, name, public)
    ]
    sys.exit("\n".join(found) or 0)
