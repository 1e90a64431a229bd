"""Jobs of several chips, and a pod whose machines share no disk."""

import shutil
import time
from pathlib import Path

import pytest
from jobs import SCENARIO, STRATEGIES, flags, reported
from on_tpu import failure_of, on_tpu, scenario_on_tpu

# Each machine has its own folder under the name "disk".
POD = """
machine() {
  rank=$1 && shift
  NODE_RANK=$rank unshare --mount sh -c 'mount --bind "$0" disk && cd disk && exec "$@"' "disk$rank" "$@"
}
machine 1 "$@" >machine1.out &
machine 0 "$@" >machine0.out
first=$?
wait $! && exit $first
"""


def on_new_pod(*words, topology="1x2", **settings):
    for disk in ("disk", "disk0", "disk1"):
        shutil.rmtree(disk, ignore_errors=True)
        Path(disk).mkdir()
    settings = {"trainer__accelerator": "tpu", "trainer__devices": 1, "trainer__num_nodes": 2} | settings
    env = {"FULMEN_JOB_SECRET": "the pod's own secret", "MASTER_ADDR": "127.0.0.1", "TPU_TOPOLOGY": topology}
    return on_tpu("sh", "-c", POD, "pod", SCENARIO, *words, *flags(**settings), env=env)


def said_by_both(word):
    first, second = (reported(Path(f"machine{rank}.out").read_text(), word) for rank in (0, 1))
    return first, second


def test_a_pod_resumes_on_new_machines_and_each_gets_the_result():
    def fit(run, **settings):
        remote = Path("bucket").absolute().as_uri()
        settings |= {"trainer__remote_dir": remote, "trainer__run_name": run}
        return on_new_pod(ckpt_path="last", trainer__strategy="ddp_spawn", **settings)

    fit("whole").succeed()
    result, weights = said_by_both("RESULT"), said_by_both("WEIGHTS")
    assert result[0] == result[1] != []
    assert list(Path("disk0").rglob("*.ckpt")) and not list(Path("disk1").iterdir())

    fault = {"hook": "training_step", "kind": "term", "rank": 1, "step": 8}
    fit("parts", **{f"model__fault__{name}": value for name, value in fault.items()}).finish()
    assert said_by_both("RESULT") == ([], [])
    fit("parts").succeed()
    assert said_by_both("TRAINING") == ([["0", "9"]], [["1", "9"]])
    assert (said_by_both("RESULT"), said_by_both("WEIGHTS")) == (result, weights)


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("", "needs its shape; set TPU_TOPOLOGY"),
        ("4x4", "TPU_TOPOLOGY is 4x4, which has 16 devices, but the job has 2 ranks"),
        ("v5e-8", 'TPU_TOPOLOGY is "v5e-8"'),
    ],
)
def test_a_pod_needs_its_shape(topology, message):
    assert message in failure_of(on_new_pod("fit", topology=topology))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("kind", "message"), [("kill", "rank 1"), ("throw", "the simulator blew up")])
def test_a_chip_that_fails_ends_the_job(strategy, kind, message):
    fault = flags(model__fault__hook="on_after_backward", model__fault__kind=kind, model__fault__rank=1)
    job = scenario_on_tpu("fit", *fault, model__fault__step=3, trainer__devices=2, trainer__strategy=strategy)
    job.await_lines("FAULT")
    struck = time.monotonic()
    assert job.finish(60) != 0
    assert time.monotonic() - struck < 30
    assert message in job.err


@pytest.mark.parametrize(("allow_tf32", "passes"), [(False, "highest"), (True, "high")])
def test_products_have_the_precision_that_is_asked_for(allow_tf32, passes):
    env = {"XLA_FLAGS": "--xla_dump_to=programs"}
    options = {"trainer__allow_tf32": "true"} if allow_tf32 else {}
    scenario_on_tpu("fit", env=env, trainer__max_steps=1, **options).succeed()
    programs = "".join(file.read_text() for file in Path("programs").glob("*before_optimizations.txt"))
    products = [line for line in programs.splitlines() if " dot(" in line]
    assert products and all(f"operand_precision={{{passes},{passes}}}" in line for line in products)
