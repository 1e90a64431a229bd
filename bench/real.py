"""Times Fulmen and the others on six real models, in turns, and prints Markdown tables."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from turns import Tables, Turn, Worker, on_cores, spread

MODELS = ["resnet", "mobilenet", "unet", "mesh", "bert", "llama"]
STEPS_OF_A_TURN = 2
TITLES = {
    "fulmen_compile": "Fulmen with `compile` and `channels_last`",
    "release_compile": "the last release, with both",
    "fulmen": "Fulmen's defaults",
    "release": "the last release's defaults",
    "pytorch": "PyTorch's eager loop, tuned",
    "torch_compile": "`torch.compile`, tuned",
    "lightning": "Lightning's defaults",
    "jax": "JAX under `jit`",
    "fulmen_compile_bf16": "Fulmen with both, in `bf16_mixed`",
}
# Each of the first is compared with the loops that follow it.
COMPARED = {
    "fulmen_compile": [
        "release_compile",
        "pytorch",
        "torch_compile",
        "lightning",
        "jax",
        "fulmen_compile_bf16",
    ],
    "fulmen": ["release", "pytorch", "lightning"],
}
HERE = Path(__file__).resolve().parent


def program_of(loop: str, options: argparse.Namespace) -> list[str]:
    if loop.startswith(("fulmen", "release")):
        build = options.build if loop.startswith("fulmen") else options.release
        return [str(build.resolve() / "bench/bench_real")]
    return [sys.executable, str(HERE / ("real_jax.py" if loop == "jax" else "real_loops.py"))]


def measure(model: str, cores: int, options: argparse.Namespace, folder: Path) -> list[Turn]:
    loops = [loop for loop in options.loops if loop != "jax" or model in ("mesh", "llama")]
    workers = {}
    try:
        for loop in loops:
            command = on_cores(cores, [*program_of(loop, options), loop, model, str(STEPS_OF_A_TURN)])
            workers[loop] = Worker(command, folder / f"{loop}.log", cores)
        first = {loop: workers[loop].perform() for loop in loops}  # It warms the workers up.
        for loop, result in first.items():
            # Their dropouts draw other masks.
            if abs(result.loss / first[loops[0]].loss - 1) > 0.03:
                sys.exit(f"{model}: {loop} has the loss {result.loss}, and {loops[0]} {first[loops[0]].loss}")
        turns = []
        for number in range(options.rounds):
            turn = {}
            for loop in loops[:: -1 if number % 2 else 1]:
                time.sleep(0.25 if cores > 1 else 0)  # OpenMP's threads spin for 0.2 s before they sleep.
                turn[loop] = workers[loop].perform()
            turns.append(turn)
        return turns
    finally:
        for worker in workers.values():
            worker.processes[0].kill()


def list_loop(loop: str, cores: int, results: dict[str, list[Turn]], tables: Tables) -> None:
    def milliseconds(turns: list[Turn]) -> str:
        return f"{statistics.median(1e3 / turn[loop].rate for turn in turns):.0f}" if loop in turns[0] else ""

    tables.add(f"Cores: {cores}. Milliseconds a step", TITLES[loop], results, milliseconds)


def compare(ours: str, other: str, cores: int, results: dict[str, list[Turn]], tables: Tables) -> None:
    def speeds(turns: list[Turn]) -> str:
        return spread([turn[ours].rate / turn[other].rate for turn in turns]) if other in turns[0] else ""

    def peaks(turns: list[Turn]) -> str:
        return f"{turns[-1][ours].peak_kb / turns[-1][other].peak_kb:.2f}×"

    tables.add(f"Cores: {cores}. Speed of {TITLES[ours]} over", TITLES[other], results, speeds)
    if other.startswith("release") and cores == 1:
        tables.add("Peak memory over the last release's", TITLES[ours], results, peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("release", type=Path, help="what scripts/build-release has built")
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--loops", nargs="+", choices=TITLES, default=[name for name in TITLES if "bf16" not in name]
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--peak", type=float, required=True, help="a core's GFLOP/s")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    tables = Tables(options.models)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, HERE / "real_models.py", *options.models], check=True, cwd=folder)
        for cores in options.cores:
            results = {model: measure(model, cores, options, folder) for model in options.models}
            for loop in options.loops:
                list_loop(loop, cores, results, tables)
                for other in COMPARED.get(loop, []):
                    if other in options.loops:
                        compare(loop, other, cores, results, tables)
            ours = options.loops[0]
            shares = [
                int((folder / f"{model}.flops").read_text())
                * statistics.median(turn[ours].rate for turn in turns)
                / (1e9 * options.peak * cores)
                for model, turns in results.items()
            ]
            title = f"Share of the peak of {options.peak:.0f} GFLOP/s a core"
            tables.tables[title][f"Cores: {cores}"] = [f"{share:.0%}" for share in shares]
    tables.print()


if __name__ == "__main__":
    main()
