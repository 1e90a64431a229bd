"""A newcomer's first mistakes each get one error, which says what to write."""

import json
import shlex
from pathlib import Path

import pytest
from jobs import BUILD, STRATEGIES, Job, scenario

FRACTION = "Write fulmen::fraction(0.1) or fulmen::batches(100)"
MISTAKES = {
    'trainer.add<fulmen::EarlyStopping>({.monitor = "val_loss"})': "Write fulmen::minimize(name) or",
    "fulmen::Trainer({.limit_train_batches = 0.1})": FRACTION,
    "fulmen::Trainer({.limit_val_batches = 100})": FRACTION,
    "fulmen::Trainer({.val_check_interval = 0.5F})": FRACTION,
}


def test_a_bare_number_or_name_does_not_compile():
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    words = shlex.split(
        next(entry["command"] for entry in commands if entry["file"].endswith("scenario.cpp"))
    )
    body = "".join(f"  {line};\n" for line in MISTAKES)
    Path("main.cpp").write_text(
        f"#include <fulmen/fulmen.h>\nvoid f(fulmen::Trainer& trainer) {{\n{body}}}\n"
    )
    job = Job(*words[: words.index("-o")], "-fsyntax-only", "main.cpp")
    assert job.finish(250) != 0
    errors = [line for line in job.err.splitlines() if "error: " in line]
    assert len(errors) == len(MISTAKES), job.err
    assert all(advice in error for advice, error in zip(MISTAKES.values(), errors, strict=True)), job.err


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("rank", [0, 1])
def test_an_uncaught_error_on_two_ranks_is_printed_once(strategy, rank):
    job = scenario("uncaught", strategy, rank)
    assert job.finish() != 0
    assert job.err.count("blew up") == 1 and job.err.count("error") == 1 and "terminate" not in job.err, (
        job.err
    )
