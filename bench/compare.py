"""Times every loop on the five small models, in turns, and prints Markdown tables."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from turns import Tables, Turn, Worker, on_cores, spread

# The batches of 64 in an epoch, and the epochs.
TASKS = {"tiny": (936, 3), "deep": (936, 2), "mlp": (936, 1), "cnn": (200, 1), "attention": (30, 1)}
MOST_BATCHES = 936
# A loop has one core, unless its name ends in _threads, _ranks or _apart.
TITLES = {
    "fulmen_compile": "Fulmen with `compile`",
    "fulmen": "Fulmen",
    "fulmen_untuned": "Fulmen without `tuned_kernels`",
    "fulmen_exported": "Fulmen, model from Python",
    "fulmen_compile_exported": "Fulmen with `compile`, model from Python",
    "release": "the last release",
    "release_compile": "the last release with `compile`",
    "jax": "JAX, the whole step under `jit`",
    "torch_compile": "`torch.compile`, fused Adam",
    "tuned": "tuned LibTorch loop",
    "usual": "usual LibTorch loop",
    "pytorch": "plain PyTorch",
    "lightning": "Lightning's defaults",
    "lightning_tuned": "Lightning tuned",
    "imported": "`import fulmen`",
    "imported_compile": "`import fulmen` with `compile`",
    "fulmen_compile_threads": "Fulmen with `compile`, 2 threads",
    "fulmen_threads": "Fulmen, 2 threads",
    "fulmen_untuned_threads": "Fulmen without `tuned_kernels`, 2 threads",
    "jax_threads": "JAX, 2 cores",
    "torch_compile_threads": "`torch.compile`, 2 threads",
    "fulmen_compile_ranks": "Fulmen with `compile`, 2 ranks",
    "fulmen_ranks": "Fulmen, 2 ranks",
    "fulmen_compile_apart": "two separate runs with `compile`, the slower",
    "fulmen_apart": "two separate runs, the slower",
    "lightning_ranks": "Lightning's defaults, 2 ranks",
    "imported_ranks": "`import fulmen`, 2 ranks",
}
# The second loop of a turn is compared with each of the others.
TURNS = [
    ["jax", "fulmen_compile", "fulmen"],
    ["torch_compile", "fulmen_compile", "release_compile"],
    ["release", "fulmen"],
    ["fulmen_untuned", "fulmen", "tuned", "usual"],
    ["lightning", "fulmen", "lightning_tuned", "pytorch"],
    ["lightning", "imported", "pytorch", "imported_compile"],
    ["fulmen", "fulmen_exported"],
    ["fulmen_compile", "fulmen_compile_exported"],
    ["jax_threads", "fulmen_compile_threads", "torch_compile_threads"],
    ["fulmen_untuned_threads", "fulmen_threads"],
    ["fulmen_apart", "fulmen_ranks", "lightning_ranks"],
    ["lightning_ranks", "imported_ranks"],
    ["fulmen_compile_apart", "fulmen_compile_ranks"],
]
HERE = Path(__file__).resolve().parent


def has_two_cores(loop: str) -> bool:
    return loop.endswith(("_threads", "_ranks", "_apart"))


def start(loop: str, tasks: list[str], options: argparse.Namespace, folder: Path) -> Worker:
    program = [sys.executable, str(HERE / ("jax_loop.py" if loop.startswith("jax") else "loops.py"))]
    if loop.startswith(("fulmen", "tuned", "usual")):
        program = [str(options.build.resolve() / "bench/bench_loops")]
    if loop.startswith("release"):
        program = [str(options.release.resolve() / "bench/bench_loops")]
    if options.accelerator == "cpu":
        program = on_cores(2 if has_two_cores(loop) else 1, program)
    threads, copies = (2 if loop.endswith(end) else 1 for end in ("_threads", "_apart"))
    return Worker([*program, loop, options.accelerator, *tasks], folder / f"{loop}.log", threads, copies)


def task_of(loop: str, model: str, warms_up: bool) -> str:
    """Two ranks take as many steps as one, on twice the samples or for twice the epochs."""
    batches, epochs = (12, 1) if warms_up else TASKS[model]
    if loop.endswith("_ranks"):
        batches, epochs = (2 * batches, epochs) if 2 * batches <= MOST_BATCHES else (batches, 2 * epochs)
    return f"{model}:{batches}:{epochs}"


def measure(loops: list[str], options: argparse.Namespace, folder: Path) -> dict[str, list[Turn]]:
    """Runs one turn again and again."""
    # An exported model differs from one in C++ by less than the drift, so it takes more rounds to tell.
    rounds = options.rounds * (3 if loops[1].endswith("_exported") else 1)
    # Round 0 warms the workers up, and is not counted.
    plan = [(number, model) for model in options.models for number in range(rounds + 1)]
    workers = {
        loop: start(loop, [task_of(loop, model, number == 0) for number, model in plan], options, folder)
        for loop in loops
    }
    processes = [process for worker in workers.values() for process in worker.processes]
    results = defaultdict(list)
    try:
        for number, model in plan:
            done = {loop: workers[loop].perform() for loop in loops[:: -1 if number % 2 else 1]}
            if number > 0:
                results[model].append(done)
        for process in processes:
            process.wait(60)
    finally:
        for process in processes:
            process.kill()
    return results


def compare(ours: str, other: str, results: dict[str, list[Turn]], tables: Tables) -> None:
    def speeds(turns: list[Turn]) -> str:
        return spread([turn[ours].rate / turn[other].rate for turn in turns])

    def peaks(turns: list[Turn]) -> str:
        return f"{statistics.median(turn[ours].peak_kb / turn[other].peak_kb for turn in turns):.2f}×"

    tables.add(f"Speed of {TITLES[ours]} over", TITLES[other], results, speeds)
    if other in ("fulmen", "lightning"):
        tables.add("Peak memory", f"{TITLES[ours]} over {TITLES[other]}", results, peaks)
    for model, turns in results.items():
        for turn in turns:
            # Two ranks take batches of twice the size.
            losses = turn[ours].loss, turn[other].loss
            if not other.endswith("_apart") and abs(losses[1] / losses[0] - 1) > 0.01:
                sys.exit(f"{model}: the losses of {ours} and {other} are {losses}")


def list_time(loop: str, results: dict[str, list[Turn]], tables: Tables) -> None:
    def microseconds(turns: list[Turn]) -> str:
        return f"{statistics.median(1e6 / turn[loop].rate for turn in turns):,.0f}"

    tables.add("Microseconds a step", TITLES[loop], results, microseconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("data", type=Path, help="a folder with Fashion-MNIST's gzipped files")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument(
        "--loops", nargs="+", choices=TITLES, default=TITLES, help="on a GPU, those of one core"
    )
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peak", type=float, help="a core's GFLOP/s, which give each model's limit")
    parser.add_argument("--release", type=Path, help="what scripts/build-release has built")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    wanted = {loop for loop in options.loops if options.accelerator == "cpu" or not has_two_cores(loop)}
    wanted -= set() if options.release else {"release", "release_compile"}
    tables = Tables(options.models)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(
            [sys.executable, HERE / "loops.py", "prepare", options.data.resolve()], check=True, cwd=folder
        )
        if options.peak:
            limits = [
                int((folder / f"{model}.flops").read_text()) / options.peak / 1e3 for model in options.models
            ]
            tables.tables["Microseconds a step"]["one core's limit"] = [f"{limit:,.0f}" for limit in limits]
        for turn in TURNS:
            loops = [loop for loop in turn if loop in wanted]
            if turn[1] not in loops or len(loops) < 2:
                continue
            results = measure(loops, options, folder)
            for loop in loops:
                list_time(loop, results, tables)
                if loop != turn[1]:
                    compare(turn[1], loop, results, tables)
    tables.print()


if __name__ == "__main__":
    main()
