"""Times Fulmen's readers beside Python's, and at ten times the size. Prints Markdown tables."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy
import pandas
import torch
from compare import spread
from PIL import Image
from vision import datasets, transforms, v2

RANDOM = numpy.random.default_rng(0)
CORES = sorted(os.sched_getaffinity(0))
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIPELINES = {
    "Pillow's transforms": [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ],
    "`v2` on tensors": [
        v2.ToImage(),
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ],
}


class Result(NamedTuple):
    samples: int
    seconds: float
    peak_kb: int = 0


def write_csv(path: Path, rows: int) -> None:
    columns: dict[str, object] = {f"real{i}": RANDOM.normal(size=rows).round(6) for i in range(6)}
    columns |= {f"whole{i}": RANDOM.integers(0, 10_000, rows) for i in range(3)}
    columns["label"] = RANDOM.choice(["north", "south", "east", "west"], rows)
    pandas.DataFrame(columns).to_csv(path, index=False)


def write_images(path: Path, count: int) -> None:
    """Smooth shapes with grain, which take about as many bytes as a photograph of that size."""
    for number in range(count):
        file = path / str(number % 10) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        if number >= 100:
            file.hardlink_to(file.with_stem(str(number % 100)))
            continue
        shapes = Image.fromarray(RANDOM.integers(20, 236, (24, 32, 3), "uint8")).resize((500, 375))
        grain = RANDOM.integers(-20, 20, (375, 500, 1))
        Image.fromarray((numpy.asarray(shapes) + grain).clip(0, 255).astype("uint8")).save(file, quality=90)


def write_tokens(path: Path, count: int) -> None:
    RANDOM.integers(0, 50_000, count, "uint16").tofile(path)


def run_fulmen(build: Path, kind: str, path: Path, workers: int = 0) -> Result:
    words = [str(build / "bench/bench_data"), kind, str(path), str(workers)]
    samples, seconds, peak_kb = subprocess.check_output(words).split()
    return Result(int(samples), float(seconds), int(peak_kb))


def time_pandas(path: Path, as_arrays: bool) -> Result:
    start = time.perf_counter()
    frame = pandas.read_csv(path)
    if as_arrays:
        pandas.factorize(frame.pop("label"), sort=True)
        frame.to_numpy("float32")
    return Result(len(frame), time.perf_counter() - start)


def run_pandas(path: Path, as_arrays: bool) -> Result:
    """It gets a new process, as Fulmen does, since memory that has been used before is faster."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(time_pandas, (path, as_arrays))


def run_pytorch(path: Path, steps: list[object], workers: int) -> Result:
    start = time.perf_counter()
    images = datasets.ImageFolder(path, v2.Compose(steps))
    loader = torch.utils.data.DataLoader(images, 32, shuffle=True, num_workers=workers)
    return Result(sum(len(batch) for batch, _ in loader), time.perf_counter() - start)


def pairs(
    rounds: int, first: Callable[[], Result], second: Callable[[], Result]
) -> list[tuple[Result, Result]]:
    """They take turns at going first."""
    results = []
    for number in range(rounds):
        done = {run: run() for run in (first, second)[:: -1 if number % 2 else 1]}
        results.append((done[first], done[second]))
    return results


def print_speed(title: str, results: list[tuple[Result, Result]]) -> None:
    assert all(ours.samples == theirs.samples for ours, theirs in results)
    rates = [
        statistics.median(one.samples / one.seconds for one in side) for side in zip(*results, strict=True)
    ]
    ratios = spread([theirs.seconds / ours.seconds for ours, theirs in results])
    print(f"| {title} | {rates[0]:,.0f} | {rates[1]:,.0f} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sizes = {
        "csv": (write_csv, 1_000_000),
        "images": (write_images, 1000),
        "tokens": (write_tokens, 50_000_000),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, (write, size) in sizes.items():
            write(folder / kind, size)
            write(folder / f"small-{kind}", size // 10)

        def ours(kind: str, size: str = "", workers: int = 0) -> Callable[[], Result]:
            return partial(run_fulmen, options.build, kind, folder / f"{size}{kind}", workers)

        print("| Samples a second | Fulmen | Python | Fulmen's speed over Python's |\n|---|---|---|---|")
        for title, as_arrays in ("alone", False), ("and the same arrays", True):
            theirs = partial(run_pandas, folder / "csv", as_arrays)
            print_speed(f"CSV, `pandas.read_csv` {title}", pairs(options.rounds, ours("csv"), theirs))
        for cores, workers in (1, 0), (2, 2):
            os.sched_setaffinity(0, CORES[:cores])
            torch.set_num_threads(cores)
            for title, steps in PIPELINES.items():
                theirs = partial(run_pytorch, folder / "images", steps, workers)
                print_speed(
                    f"JPEG, {title}, {cores} of the cores",
                    pairs(options.rounds, ours("images", workers=workers), theirs),
                )
        print("\n| At ten times the size | Time | Peak memory |\n|---|---|---|")
        for kind in sizes:
            results = pairs(options.rounds, ours(kind), ours(kind, "small-"))
            memory = statistics.median(large.peak_kb / small.peak_kb for large, small in results)
            times = spread([large.seconds / small.seconds for large, small in results])
            print(f"| {kind} | {times} | {memory:.2f}× |")


if __name__ == "__main__":
    main()
