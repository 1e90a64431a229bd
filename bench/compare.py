"""Times every loop on every model, in turns, and prints a Markdown table.

A machine's speed drifts, so each loop runs right before or after Fulmen, and is compared with that run.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

# The batches of 64 in an epoch, and the epochs.
TASKS = {"tiny": "936:3", "mlp": "936:1", "cnn": "120:1"}
TITLES = {
    "fulmen": "Fulmen",
    "tuned": "tuned LibTorch loop",
    "usual": "usual LibTorch loop",
    "pytorch": "plain PyTorch",
    "lightning": "Lightning's defaults",
    "lightning_tuned": "Lightning tuned",
    "fulmen_2": "Fulmen, 2 ranks",
    "apart_2": "two separate runs at once, the slower",
    "lightning_2": "Lightning's defaults, 2 ranks",
}
NATIVE = ("apart_2", "fulmen", "fulmen_2", "tuned", "usual")
TURNS = [
    ["tuned", "fulmen", "usual"],
    ["lightning", "fulmen", "lightning_tuned"],
    ["pytorch", "fulmen", "fulmen_2", "lightning_2"],
    ["tuned", "fulmen", "fulmen_2", "apart_2"],
]
RATIO = "**{:.2f}×** ({:.2f}-{:.2f})"
LOOPS_PY = Path(__file__).resolve().with_name("loops.py")


class Result(NamedTuple):
    rate: float
    loss: float
    peak_kb: float


Turn = dict[str, Result]


class Worker:
    """A loop's process, which does the next of its tasks when it is told to."""

    def __init__(self, loop: str, tasks: list[str], options: argparse.Namespace, folder: Path) -> None:
        native = options.build.resolve() / "bench/bench_loops"
        program = [str(native)] if loop in NATIVE else [sys.executable, str(LOOPS_PY)]
        self.log = folder / f"{loop}.log"
        with self.log.open("w") as log:
            self.processes = [
                subprocess.Popen(
                    [*program, loop, options.accelerator, *tasks],
                    cwd=folder,
                    env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
                for _ in range(2 if loop == "apart_2" else 1)
            ]
        # Cores drift apart too. This also leaves Fulmen's writing threads no core of their own.
        if options.accelerator == "cpu" and not loop.endswith("_2"):
            os.sched_setaffinity(self.processes[0].pid, {min(os.sched_getaffinity(0))})

    def perform(self) -> Result:
        for process in self.processes:
            assert process.stdin
            os.write(process.stdin.fileno(), b"\n")
        return min(self.result_of(process) for process in self.processes)

    def result_of(self, process: subprocess.Popen[bytes]) -> Result:
        for line in process.stdout or []:
            if line.startswith(b"RESULT"):
                return Result(*map(float, line.split()[1:]))
        sys.exit(self.log.read_text())


def measure(options: argparse.Namespace, folder: Path) -> dict[str, list[Turn]]:
    subprocess.run([sys.executable, LOOPS_PY, "prepare", options.data.resolve()], check=True, cwd=folder)
    turns = [kept for turn in TURNS if len(kept := [loop for loop in turn if loop in options.loops]) > 1]
    # Round 0 warms the workers up, and is not counted. Every other round goes backwards.
    plan = [
        (number, model, turn[:: -1 if number % 2 else 1])
        for number in range(options.rounds + 1)
        for model in (TASKS if number > 0 else ["tiny"])
        for turn in turns
    ]
    workers = {}
    for loop in options.loops:
        tasks = [
            f"{model}:{TASKS[model] if number else '40:1'}" for number, model, turn in plan if loop in turn
        ]
        workers[loop] = Worker(loop, tasks, options, folder)
    processes = [process for worker in workers.values() for process in worker.processes]
    results = defaultdict(list)
    try:
        for number, model, turn in plan:
            done = {loop: workers[loop].perform() for loop in turn}
            if number > 0:
                results[model].append(done)
        for process in processes:
            process.wait(60)
    finally:
        for process in processes:
            process.kill()
    return results


def spread(values: list[float], form: str) -> str:
    """The median and the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return form.format(middle, low, high)


def print_table(title: str, rows: dict[str, list[str]]) -> None:
    for name, cells in [(title, list(TASKS)), ("---", ["---"] * len(TASKS)), *rows.items()]:
        print(f"| {name} | " + " | ".join(cells) + " |")
    print()


def report(results: dict[str, list[Turn]], loops: list[str]) -> None:
    rates, ratios, scaling = defaultdict(list), defaultdict(list), defaultdict(list)
    for loop, (model, turns) in itertools.product(loops, results.items()):
        title, ours = TITLES[loop], "fulmen_2" if loop == "lightning_2" else "fulmen"
        pairs = [(turn[ours], turn[loop]) for turn in turns if loop in turn]
        rates[title].append(spread([theirs.rate for _, theirs in pairs], "{:.0f} ({:.0f}-{:.0f})"))
        if loop in ("fulmen_2", "apart_2"):
            scaling[title].append(spread([2 * theirs.rate / own.rate for own, theirs in pairs], RATIO))
        elif loop != "fulmen":
            ratios[title].append(spread([own.rate / theirs.rate for own, theirs in pairs], RATIO))
            for own, theirs in pairs:
                if abs(theirs.loss / own.loss - 1) > 0.05:
                    sys.exit(f"{title}, {model}: the loss is {theirs.loss}, and Fulmen's is {own.loss}")
    print_table("Fulmen's speed over that of", ratios)
    print_table("Samples a second, over one rank's", scaling)
    print_table("Steps a second", rates)
    for turn in results["tiny"]:
        if "lightning" in turn:  # The first, as later ones follow larger models.
            own_mb, their_mb = turn["fulmen"].peak_kb / 1024, turn["lightning"].peak_kb / 1024
            print(f"peak memory on tiny: {own_mb:.0f} MiB, and Lightning's is {their_mb:.0f} MiB")
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("data", type=Path, help="a folder with Fashion-MNIST's gzipped files")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument(
        "--loops", nargs="+", choices=TITLES, help="all by default; on a GPU, those of one rank"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    wanted = options.loops or [
        loop for loop in TITLES if options.accelerator == "cpu" or not loop.endswith("_2")
    ]
    options.loops = [loop for loop in TITLES if loop in wanted or loop == "fulmen"]
    with tempfile.TemporaryDirectory() as folder:
        report(measure(options, Path(folder)), options.loops)


if __name__ == "__main__":
    main()
