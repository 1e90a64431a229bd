"""Times every loop on every model, in turns, and prints a Markdown table.

A machine's speed drifts, so each loop runs right before or after Fulmen, and is compared with that run.
"""

import argparse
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
    "lightning_2": "Lightning's defaults, 2 ranks",
}
NATIVE = ("fulmen", "fulmen_2", "tuned", "usual")
TURNS = [
    ["tuned", "fulmen", "usual"],
    ["lightning", "fulmen", "lightning_tuned"],
    ["pytorch", "fulmen", "fulmen_2", "lightning_2"],
]
LOOPS_PY = Path(__file__).resolve().with_name("loops.py")


class Result(NamedTuple):
    rate: float
    loss: float
    peak_kb: float


Turn = dict[str, Result]


class Worker:
    """A process that does the next of its tasks when it is told to."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self.log = folder / f"{id(self)}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def perform(self) -> Result:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        for line in self.process.stdout:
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
        program = (
            [options.build.resolve() / "bench/bench_loops"] if loop in NATIVE else [sys.executable, LOOPS_PY]
        )
        tasks = [
            f"{model}:{TASKS[model] if number else '40:1'}" for number, model, turn in plan if loop in turn
        ]
        workers[loop] = Worker([*map(str, program), loop, options.accelerator, *tasks], folder)
    results = defaultdict(list)
    try:
        for number, model, turn in plan:
            done = {loop: workers[loop].perform() for loop in turn}
            if number > 0:
                results[model].append(done)
        for worker in workers.values():
            worker.process.wait(60)
    finally:
        for worker in workers.values():
            worker.process.kill()
    return results


def spread(values: list[float], digits: int) -> tuple[str, str]:
    low, middle, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    return f"{middle:.{digits}f}", f"({low:.{digits}f}-{high:.{digits}f})"


def report(results: dict[str, list[Turn]], loops: list[str]) -> None:
    rates, ratios = [], []
    for loop in loops:
        ours = "fulmen_2" if loop == "lightning_2" else "fulmen"
        rates.append([TITLES[loop]])
        ratios.append(["one rank, in samples a second, with two" if loop == "fulmen_2" else TITLES[loop]])
        for model, all_turns in results.items():
            pairs = [(turn[ours], turn[loop]) for turn in all_turns if loop in turn]
            rates[-1].append(" ".join(spread([theirs.rate for _, theirs in pairs], 0)))
            two = loop == "fulmen_2"
            each = [2 * theirs.rate / own.rate if two else own.rate / theirs.rate for own, theirs in pairs]
            ratios[-1].append("**{}×** {}".format(*spread(each, 2)))
            for own, theirs in pairs:
                if not two and abs(theirs.loss / own.loss - 1) > 0.05:
                    sys.exit(
                        f"{TITLES[loop]}, {model}: the loss is {theirs.loss}, and Fulmen's is {own.loss}"
                    )
    for title, rows in (("Fulmen's speed over that of", ratios[1:]), ("Steps a second", rates)):
        for row in ([title, *results], ["---"] * (len(results) + 1), *rows):
            print("| " + " | ".join(row) + " |")
        print()
    for turn in results["tiny"]:
        if "lightning" in turn:  # The first, as later ones follow larger models.
            own_mb, their_mb = turn["fulmen"].peak_kb / 1024, turn["lightning"].peak_kb / 1024
            print(
                f"peak memory on tiny: {own_mb:.0f} MiB, and Lightning's is {their_mb:.0f} MiB"
            )
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("data", type=Path, help="a folder with Fashion-MNIST's gzipped files")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument(
        "--loops", nargs="+", choices=TITLES, help="all by default; on a GPU, those of one rank"
    )
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    wanted = options.loops or [
        loop for loop in TITLES if options.accelerator == "cpu" or not loop.endswith("_2")
    ]
    options.loops = [loop for loop in TITLES if loop in wanted or loop == "fulmen"]
    with tempfile.TemporaryDirectory() as folder:
        report(measure(options, Path(folder)), options.loops)


if __name__ == "__main__":
    main()
