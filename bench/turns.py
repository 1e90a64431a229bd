"""Workers that take turns, and the tables of their results.

A machine's speed drifts, so each loop runs within seconds of the one that it is compared with.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    rate: float
    loss: float
    peak_kb: float


Turn = dict[str, Result]


def on_cores(count: int, command: list[str]) -> list[str]:
    """Cores drift apart too. This also leaves Fulmen's writing threads no core of their own."""
    return ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:count])), *command]


class Worker:
    """A loop's process, or several copies of it. It does its next task when it is told to."""

    def __init__(self, command: list[str], log: Path, threads: int, copies: int = 1) -> None:
        self.log = log
        with log.open("w") as errors:
            self.processes = [
                subprocess.Popen(
                    command,
                    cwd=log.parent,
                    env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                )
                for _ in range(copies)
            ]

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


class Timer:
    """A worker's own side. It times that many steps at each line of input, and exits at its end."""

    def __init__(self, steps: int) -> None:
        self.steps, self.begun, self.start = steps, 0, 0.0

    def begin_step(self, last_loss: Callable[[], float]) -> None:
        if self.begun % self.steps == 0:
            if self.begun > 0:
                rate = self.steps / (time.perf_counter() - self.start)
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                print(f"\nRESULT {rate} {last_loss()} {peak}", flush=True)
            if not sys.stdin.readline():
                sys.exit()
            self.start = time.perf_counter()
        self.begun += 1


class Tables:
    def __init__(self, models: list[str]) -> None:
        self.models = models
        self.tables: dict[str, dict[str, list[str]]] = defaultdict(dict)

    def add(
        self, title: str, row: str, results: dict[str, list[Turn]], cell: Callable[[list[Turn]], str]
    ) -> None:
        self.tables[title].setdefault(row, [cell(results[model]) for model in self.models])

    def print(self) -> None:
        for title, rows in sorted(self.tables.items()):
            for name, cells in [(title, self.models), ("---", ["---"] * len(self.models)), *rows.items()]:
                print(f"| {name} | " + " | ".join(cells) + " |")
            print()


def spread(ratios: list[float]) -> str:
    """The median and the quartiles."""
    low, middle, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"**{middle:.2f}×** ({low:.2f}-{high:.2f})"
