"""Starts programs on the pretend TPU machine. The tests' own process never loads TorchTPU."""

from jobs import ROOT, SCENARIO, Job, flags

TPU_ENV = ROOT / "scripts/tpu-env"
WHEELS = Job(TPU_ENV, "printenv", "PYTHONPATH").succeed().out.partition(":")[0].strip()


def on_tpu(*command, env=None):
    """`env` is set within, so that it can override what tpu-env sets."""
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    return Job(TPU_ENV, "--slice", "env", *variables, *command)


def scenario_on_tpu(*words, env=None, **settings):
    return on_tpu(SCENARIO, *words, *flags(**{"trainer__accelerator": "tpu"} | settings), env=env)


def failure_of(job):
    assert job.finish() in (1, 2), job.err
    return job.err
