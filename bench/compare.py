"""compare.py BUILD DATA ROUNDS: times every loop on every model, in turns, and prints Markdown tables."""

import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

STEPS = {"tiny": 450, "mlp": 200, "cnn": 50}
NATIVE = {
    "fulmen": "Fulmen",
    "fulmen_2": "Fulmen, 2 ranks",
    "tuned": "tuned LibTorch loop",
    "usual": "usual LibTorch loop",
}
PYTHON = {
    "lightning": "Lightning's defaults",
    "lightning_2": "Lightning's defaults, 2 ranks",
    "lightning_tuned": "Lightning tuned",
    "pytorch": "plain PyTorch",
}
Samples = dict[tuple[str, str], list[list[float]]]


def run(*command: object) -> list[list[float]]:
    """Returns the steps a second, the loss and the peak memory in kB, for each model."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    done = subprocess.run([str(word) for word in command], capture_output=True, env=env, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return [
        [float(word) for word in line.split()[1:]]
        for line in done.stdout.splitlines()
        if line.startswith("RESULT")
    ]


def measure(build: Path, data: str, rounds: int) -> Samples:
    samples: Samples = defaultdict(list)
    for _ in range(rounds):
        for native, python in zip(NATIVE, PYTHON, strict=True):
            for model, steps in STEPS.items():
                samples[native, model] += run(build / "bench/bench_loops", native, model, steps, data)
            tasks = [f"{model}:{steps}" for model, steps in STEPS.items()]
            for model, result in zip(
                STEPS, run(sys.executable, Path(__file__).with_name("loops.py"), python, *tasks), strict=True
            ):
                samples[python, model].append(result)
    return samples


def report(samples: Samples) -> None:
    def median(loop: str, model: str, field: int = 0) -> float:
        return statistics.median(result[field] for result in samples[loop, model])

    print(
        "| Steps a second: median (range), and Fulmen's ratio to it | "
        + " | ".join(STEPS)
        + " |\n|---|---|---|---|"
    )
    for loop, title in (NATIVE | PYTHON).items():
        ours = "fulmen_2" if loop.endswith("_2") else "fulmen"
        cells = []
        for model in STEPS:
            rates = [result[0] for result in samples[loop, model]]
            ratio = "" if loop == ours else f" **{median(ours, model) / median(loop, model):.2f}×**"
            cells.append(f"{median(loop, model):.0f} ({min(rates):.0f}-{max(rates):.0f}){ratio}")
            # Lightning shuffles on several ranks, whatever the loader says.
            if abs(median(loop, model, 1) / median(ours, model, 1) - 1) > (
                0.2 if loop == "lightning_2" else 0.05
            ):
                sys.exit(f"{title}, {model}: loss {median(loop, model, 1)}, not {median(ours, model, 1)}")
        print(f"| {title} | " + " | ".join(cells) + " |")
    print()
    for model in STEPS:
        print(f"{model}: two ranks give {2 * median('fulmen_2', model) / median('fulmen', model):.2f}× one")
    memory = median("fulmen", "tiny", 2) / median("lightning", "tiny", 2)
    print(f"tiny: peak memory is {memory:.2f} of Lightning's")


if __name__ == "__main__":
    report(measure(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
