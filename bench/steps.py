"""steps.py BUILD: times a step through Fortran beside one through C++, on the same exported models.

Both programs stay alive on one core, and take turns of 20 steps, so that a noisy machine slows both alike.
"""

import os
import shutil
import statistics
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

MODELS = {"9-64-1": 128, "64-256-256-16": 128}
STEPS, TURNS, STARTS = 20, 100, 5


def export(widths: list[int]) -> None:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    any_batch = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(
        nn.Sequential(*layers[:-1]), (torch.ones(2, widths[0]),), dynamic_shapes=any_batch
    )
    torch.export.save(program, "steps.pt2")


def take_turn(program: "subprocess.Popen[str]") -> float:
    assert program.stdin and program.stdout
    print(STEPS, file=program.stdin, flush=True)
    return float(program.stdout.readline()) / STEPS


def time_turns(commands: list[list[str]]) -> list[list[float]]:
    pipe = subprocess.PIPE
    programs = [
        subprocess.Popen(c, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) for c in commands
    ]
    turns = [[take_turn(program) for program in programs] for _ in range(TURNS + 5)]
    for program in programs:
        program.communicate()
    return turns[5:]


def main(build: Path) -> None:
    sources = [build / "src/frontends/fortran/fulmen.F90", Path(__file__).with_suffix(".f90")]
    library = [f"-L{build}/src/frontends/c", f"-Wl,-rpath,{build}/src/frontends/c", "-lfulmen_c"]
    subprocess.run(["gfortran", "-O2", *map(str, sources), *library, "-o", "steps"], check=True)
    Path("steps.yaml").write_text(
        "model: {file: steps.pt2, loss: mse}\n"
        "trainer: {accelerator: cpu, enable_model_summary: false, enable_progress_bar: false}\n"
    )
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Model | Batch | C++, µs | Fortran, µs | Ratio | Quartiles |\n|---|---|---|---|---|---|")
    for name, samples in MODELS.items():
        widths = [int(width) for width in name.split("-")]
        export(widths)
        shutil.copy("steps.pt2", f"{name}.pt2")  # For columns.cpp.
        sizes = [str(widths[0]), str(widths[-1]), str(samples)]
        commands = [
            [str(build / "bench/bench_steps"), "steps.pt2", *sizes],
            ["./steps", "steps.yaml", *sizes],
        ]
        turns = [turn for _ in range(STARTS) for turn in time_turns(commands)]
        cpp, fortran = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
        low, ratio, high = statistics.quantiles(second / first for first, second in turns)
        print(f"| {name} | {samples} | {cpp:.0f} | {fortran:.0f} | {ratio:.3f} | {low:.3f}-{high:.3f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
