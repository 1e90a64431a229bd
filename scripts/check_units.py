"""Checks the C++ units whose very same inputs have not passed before.

    check_units.py tidy       clang-tidy on each unit in build/
    check_units.py headers    each public header compiled by itself

A unit's inputs are the tool, its settings, the unit's command, and the contents of every file that it reads.
Each pass leaves an empty file, named by the hash of those, in $XDG_CACHE_HOME/fulmen or ~/.cache/fulmen. The
checkout's path is left out of the hash, so all checkouts on a machine share their passes.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fulmen"
CORES = len(os.sched_getaffinity(0))


@dataclass
class Unit:
    file: str
    # The compiler and its flags, without the files that it reads and writes.
    compiler: list[str]
    reads: list[str]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def built_units() -> dict[str, list[str]]:
    """Each file's compiler, with LibTorch's headers in place of the precompiled ones."""
    compilers = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        if "-include-pch" in words:
            place = words.index("-include-pch")
            del words[place - 1 : place + 3]  # Each of the two words follows a -Xclang.
        compilers[entry["file"]] = words[: words.index("-o")]
    return compilers


def scan(compilers: dict[str, list[str]], scratch: Path) -> list[Unit]:
    database = scratch / "compile_commands.json"
    entries = [
        {"arguments": [*compiler, "-c", file], "directory": str(BUILD), "file": file}
        for file, compiler in compilers.items()
    ]
    database.write_text(json.dumps(entries))
    found = output_of("clang-scan-deps", "-format=experimental-full", f"-compilation-database={database}")
    commands = [unit["commands"][0] for unit in json.loads(found)["translation-units"]]
    reads = {command["input-file"]: command["file-deps"] for command in commands}
    return [Unit(file, compiler, reads[file]) for file, compiler in compilers.items()]


def digest(text: bytes) -> str:
    return hashlib.sha256(text.replace(bytes(ROOT), b"")).hexdigest()


@functools.cache
def digest_of_file(path: str | Path) -> str:
    return digest(bytes(Path(path)) + b"\0" + Path(path).read_bytes())


def check(units: list[Unit], settings: str, command_for: Callable[[Unit], list[str]]) -> bool:
    """Runs the command of each unit that has no pass, and prints what fails."""

    def pass_of(unit: Unit) -> Path:
        inputs = [settings, digest_of_file(__file__), *unit.compiler, *map(digest_of_file, unit.reads)]
        return PASSES / digest("\0".join(inputs).encode())

    def passes(unit: Unit, command: list[str]) -> bool:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode != 0:
            print(f"{unit.file} has failed:\n{done.stdout}", flush=True)
        # A file that was edited meanwhile may have been read in either form.
        elif all(digest_of_file(path) == digest_of_file.__wrapped__(path) for path in unit.reads):
            pass_of(unit).touch()
        return done.returncode == 0

    PASSES.mkdir(parents=True, exist_ok=True)
    due = [unit for unit in units if not pass_of(unit).exists()]
    print(f"Checking {len(due)} of {len(units)} units; the others have passed as they are.", flush=True)
    with ThreadPoolExecutor(CORES) as pool:
        return all(list(pool.map(passes, due, [command_for(unit) for unit in due])))


def tidy(scratch: Path) -> bool:
    compilers = {
        file: compiler
        for file, compiler in built_units().items()
        if not file.endswith(("precompiled.cpp", "cmake_pch.hxx.cxx"))
    }
    settings = output_of("clang-tidy", "--version").partition("Host CPU")[0]
    settings += digest_of_file(ROOT / ".clang-tidy")
    command = ["clang-tidy", "--quiet", f"-p={BUILD}", f"--config-file={ROOT / '.clang-tidy'}"]
    return check(scan(compilers, scratch), settings, lambda unit: [*command, unit.file])


def headers(scratch: Path) -> bool:
    # This unit has the library's flags, and no precompiled header.
    flags = next(words for file, words in built_units().items() if file.endswith("/core/version.cpp"))
    compiler = [word for word in flags if word != f"-I{ROOT}/src"] + ["-xc++-header"]
    # scripts/test-solvers compiles those that need MPI.
    files = sorted(str(file) for file in (ROOT / "include").rglob("*.h") if file.name != "mpi.h")

    # Most of the time would go into these headers. Each is precompiled for the units that include it anyway.
    @functools.cache
    def precompiled(header: str) -> list[str]:
        source, result = scratch / f"all_of_{Path(header).name}", scratch / f"{Path(header).name}.pch"
        source.write_text(f"#include <{header}>\n")
        output_of(*compiler, "-fpch-instantiate-templates", "-c", source, "-o", result)
        return ["-include-pch", str(result)]

    def command_for(unit: Unit) -> list[str]:
        for header in ("torch/types.h", "ATen/core/Tensor.h"):
            if any(path.endswith(f"/{header}") for path in unit.reads):
                return [*compiler, *precompiled(header), "-fsyntax-only", unit.file]
        return [*compiler, "-fsyntax-only", unit.file]

    settings = output_of(compiler[0], "--version")
    return check(scan(dict.fromkeys(files, compiler), scratch), settings, command_for)


if __name__ == "__main__":
    checks = {"tidy": tidy, "headers": headers}
    if len(sys.argv) != 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if checks[sys.argv[1]](Path(folder)) else 1)
