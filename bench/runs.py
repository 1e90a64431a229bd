"""runs.py BUILD: times `fulmen runs` and `fulmen report` on 1,000 runs, and Chromium drawing the report."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS, ROWS = 1000, 1000
METRICS = ["train_acc", "train_loss", "val_acc", "val_loss"]


def write_run(folder: Path, dice: random.Random) -> None:
    rate = 10 ** dice.uniform(-5, -2)
    rows = [[(1 + rate * step) ** -1 + dice.random() / 50 for _ in METRICS] for step in range(ROWS)]
    lines = [",".join(map(str, [step // 100, step * 50, *row])) for step, row in enumerate(rows)]
    settings = {"lr": rate, "width": dice.choice([64, 128, 256])} | {f"fixed_{i}": i for i in range(20)}
    record = {
        "status": "finished",
        "hyperparameters": settings,
        "metrics": dict(zip(METRICS, rows[-1], strict=True)),
    }
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_text("\n".join([",".join(["epoch", "step", *METRICS]), *lines, ""]))
    (folder / "run.json").write_text(json.dumps(record, indent=2))


def seconds(*command: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(build: Path) -> None:
    dice = random.Random(0)
    for number in range(RUNS):
        write_run(Path(f"many/version_{number}"), dice)
    fulmen = str(build / "tools/fulmen")
    print(f"fulmen runs: {seconds(fulmen, 'runs', 'many', '--sort=val_loss'):.2f} s")
    print(f"fulmen report: {seconds(fulmen, 'report', 'many'):.2f} s")
    print(f"The report has {Path('report.html').stat().st_size / 1e6:.1f} MB.")
    if shutil.which("chromium"):
        browser = [
            "unshare",
            "--net",
            "--map-root-user",
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
        ]
        browser += ["--user-data-dir=profile", "--window-size=1400,1000", "--screenshot=report.png"]
        print(f"Chromium, from its start: {seconds(*browser, Path('report.html').absolute().as_uri()):.2f} s")
    else:
        print("There is no chromium to draw it.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
