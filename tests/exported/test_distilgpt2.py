"""The fine-tuning example, on the published weights."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from jobs import BUILD, ROOT, Job, wait_until

EXAMPLE = ROOT / "examples/distilgpt2"


def script(name, argument):
    """It runs without timm's torchvision, which does not fit conda's PyTorch."""
    start = f"import runpy, sys; sys.modules['torchvision'] = None; sys.path.append({str(EXAMPLE)!r})"
    return Job(sys.executable, "-Bc", f"{start}; runpy.run_module({name!r}, None, '__main__')", argument)


@pytest.mark.timeout(1800)
def test_it_resumes_after_a_kill_and_transformers_gives_the_same_perplexity():
    before = script("prepare", ROOT / "docs/guide.md").succeed(600)
    command = [BUILD / "tools/fulmen", "fit", "--config", EXAMPLE / "config.yaml", "--trainer.max_steps=6"]
    command += ["--callbacks.ModelCheckpoint.every_n_train_steps=3", "--trainer.accelerator=cpu"]
    killed = Job(*command)
    wait_until(
        lambda: list(Path("runs").glob("*/checkpoints/*.ckpt")) or killed.process.poll() is not None, 600
    )
    killed.process.send_signal(signal.SIGKILL)
    assert killed.finish() == -signal.SIGKILL, killed.err
    assert "step 3" in Job(*command).succeed(600).err

    checkpoint = next(Path("runs").glob("*/checkpoints/*.ckpt"))
    assert torch.load(checkpoint, mmap=True)["global_step"] == 6
    ours = Job(command[0], "validate", *command[2:4], f"--ckpt_path={checkpoint}").succeed(600)
    theirs = script("finish", checkpoint).succeed(600)
    loss = float(re.search(r"val_loss\W+([\d.]+)", ours.out + ours.err)[1])
    first, last = (float(job.lines("Perplexity:")[0][0]) for job in (before, theirs))
    print(first, last, torch.tensor(loss).exp().item())
    assert torch.tensor(loss).exp().item() == pytest.approx(last, rel=1e-3)
    assert last < 0.9 * first
    for folder in ("runs", "tuned"):
        shutil.rmtree(folder)  # Gigabytes.
