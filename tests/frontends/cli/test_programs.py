"""The command line and the terminal, as a user meets them."""

import csv
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios
from pathlib import Path
from xml.etree import ElementTree

import pytest
from jobs import ROOT, SCENARIO, Job, scenario


def test_the_saved_config_reproduces_the_run():
    first = scenario("--seed=null", "--callbacks.EMAWeightAveraging.decay", "0.5", model__lr="3e-2").succeed()
    second = scenario("--config", "runs/version_0/config.yaml").succeed()
    assert first.weights() == second.weights()
    assert Path("runs/version_0/config.yaml").read_text() == Path("runs/version_1/config.yaml").read_text()


def test_configs_stack_as_people_save_them():
    Path("a.yaml").write_bytes(
        b"\xef\xbb\xbf# mine\r\n\r\ndata:\r\nTrainer:\r\n"
        b"  max_epochs: 1e1  # ten\r\n  detect_anomaly: True\r\n"
        b"  limit_val_batches: 1.0\r\n  max_time: 00:01:30\r\nmodel: {lr: 1e-5, width: 3}\r\n"
    )
    Path("b.yaml").write_text(
        "---\nmodel.width: 5\ncallbacks:\n  ModelCheckpoint: false\n  ThroughputMonitor:\n", "utf-16"
    )
    Path("empty.yaml").touch()
    words = [
        "--trainer.limit_test_batches=1",
        "-c",
        "a.yaml",
        "--config=b.yaml",
        "-c",
        "empty.yaml",
        "--print_config",
    ]
    printed = scenario(*words).succeed().out
    for line in (
        "max_epochs: 10",
        "detect_anomaly: true",
        "limit_val_batches: 1.0",
        "limit_test_batches: 1",
        "max_time: 90.0",
        "lr: 1.0e-05",
        "width: 5",
        "callbacks:\n  ThroughputMonitor: {}",
    ):
        assert line + "\n" in printed
    assert "--model.fault.rank=0" in scenario("--help").succeed().out


def test_a_dotted_name_leaves_the_rest_of_a_map():
    name = "--callbacks.GradientAccumulationScheduler.scheduling"
    printed = scenario(f"{name}.4=2", f"{name}.8=3", f"{name}.4=5", "--print_config").succeed().out
    assert re.search(r"scheduling:\s+4: 5\s+8: 3\n", printed)


def test_a_piped_config_is_refused_where_ranks_would_read_it_again():
    command = f"'{SCENARIO}' --config <(echo 'model: {{lr: 0.5}}') --trainer.devices="
    Job("bash", "-c", command + "1").succeed()
    job = Job("bash", "-c", command + "2")
    assert job.finish() == 2 and "is a pipe" in job.err


def test_a_runs_seed_comes_back_with_it():
    drawn = {"data__noise": 1}
    fitted = scenario("fit", "--seed=null", trainer__max_epochs=1, **drawn).succeed().lines("DATA")
    assert (
        scenario("fit", "--seed=null", trainer__max_epochs=1, data__noise=2).succeed().lines("DATA") != fitted
    )
    assert scenario("validate", "--seed=null", **drawn).succeed().lines("DATA") == fitted
    assert scenario("fit", "--seed=null", ckpt_path="last", **drawn).succeed().lines("DATA") == fitted
    other = scenario("validate", "--seed=5", trainer__run_name="version_0", **drawn)
    assert other.finish() == 1 and "may split its data otherwise; give --seed=" in other.err


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(28))
MISTAKES = {
    "--trainer.max_epoch=3": 'did you mean "trainer.max_epochs"?',
    "--callbacks.EarlyStoping": 'did you mean "callbacks.EarlyStopping"?',
    "--callbacks.EarlyStopping": "monitor is not set",
    "--callbacks.ModelCheckpoint.monitor=x": "minimize(NAME) or maximize(NAME)",
    "--trainer.max_epochs=2.5": 'trainer.max_epochs is "2.5"; it must be a whole number',
    "--trainer.max_epochs": "it must be a whole number",
    "--trainer.max_epochs=-2": "max_epochs is -2",
    "--trainer.precision=8": "one of fp32, fp64",
    "--config=absent.yaml": "No such file",
    "--config=/dev/zero": "past the limit of 1 MiB",
    "fitt": 'did you mean "fit"?',
    "trainer:\n\tmax_epochs: 3\n": "line 2 is indented with a tab",
    "seed: 1\nseed: 2\n": "a second time",
    "trainer: {<<: 3}\n": "merges something that is no section",
    "```yaml\nseed: 1\n```\n": "remove the ```",
    "seed:\u00a01\ntrainer:\n": "no-break spaces",
    "seed: [1\n": "not valid YAML",
    "seed: " + "[" * 500_000 + "\n": "nested past the limit",
    "- " * 100_000 + "\n": "nested past the limit",
    "seed: &a [*a]\n": "nested past the limit",
    LAUGHS: "unfolds past the limit",
}


@pytest.mark.parametrize(("given", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_gets_one_message(given, message):
    Path("bad.yaml").write_text(given)
    job = scenario("--config=bad.yaml" if "\n" in given else given)
    assert job.finish(20) == 2 and message in job.err and len(job.err.splitlines()) == 1


def test_of_merged_sections_the_first_wins():
    Path("merged.yaml").write_text(
        "trainer: {<<: [{min_epochs: 1}, {min_epochs: 2, min_steps: 3, max_steps: 4}], max_steps: 5}\n"
    )
    scenario("--config=merged.yaml").succeed()
    saved = Path("runs/version_0/config.yaml").read_text().splitlines()
    assert {"  min_epochs: 1", "  min_steps: 3", "  max_steps: 5"} <= set(saved)


def test_names_stay_text():
    names = ["a,b", 'say "x"', "x/y", "<b>&", "=SUM(1)", "損失"]
    scenario(
        callbacks__ModelCheckpoint__filename="{x/y:.0f}",
        model__names="[" + ", ".join(f"'{name}'" for name in names) + "]",
    ).succeed()
    with open("runs/version_0/metrics.csv", encoding="utf-8") as file:
        assert {"'=SUM(1)", *names} - set(next(csv.reader(file))) == {"=SUM(1)"}
    assert set(names) <= set(ElementTree.parse("runs/version_0/metrics.svg").getroot().itertext())
    assert os.listdir("runs/version_0/checkpoints") == ["x_y=35.ckpt"]


def on_terminal(columns, *words, status=0, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    shown = ["--trainer.enable_progress_bar", "--trainer.enable_model_summary", "--model.pause=0.04"]
    env = os.environ | {"LC_ALL": "C.UTF-8", "TERM": "xterm", "NO_COLOR": ""} | env
    process = subprocess.Popen([SCENARIO, *shown, *words], env=env, stdout=theirs)
    os.close(theirs)
    output = b""
    try:
        while chunk := os.read(ours, 65536):
            output += chunk
    except OSError:  # That is how a terminal ends.
        os.close(ours)
    assert process.wait() == status
    return output.decode()


def left_on_screen(output):
    """The lines as a terminal shows them in the end, after all overwriting and erasing."""
    lines = []
    for written in re.sub(r"\033\[[\d;]*m", "", output).split("\n"):
        line = ""
        for stroke in written.split("\r"):
            text = stroke.replace("\033[K", "")
            line = text if text != stroke else text + line[len(text) :]
        lines.append(line)
    return lines


@pytest.mark.parametrize("columns", [80, 36])
def test_the_terminal_is_never_overrun(columns):
    output = on_terminal(columns)
    lines = re.split(r"[\r\n]", re.sub(r"\033\[[\d;]*[mK]", "", output))
    assert max(len(line) for line in lines if not line.startswith("RESULT")) <= columns
    assert "\033[1m" in output and sum("left" in line for line in lines) > 3
    assert any("━" in line and "train_loss" in line for line in lines) == (columns == 80)


def test_no_color_and_colab():
    output = on_terminal(80, NO_COLOR="1", COLAB_GPU="1")
    assert not re.search(r"\033\[[\d;]*m", output)
    assert set(re.findall(r"Epoch.*?(\d+)/12", output)) == {"12"}  # No batch before the 20th, or the last.


@pytest.mark.timeout(60)
def test_a_signal_in_a_validation_leaves_no_half_drawn_bar(capfd):
    output = on_terminal(
        80,
        "--model.fault={hook: validation_step, kind: term, step: 24}",
        "--model.validation_pause=0.11",  # Longer than the bar waits between two drawings.
        "--trainer.limit_val_batches=3",
        "--trainer.num_sanity_val_steps=0",
        status=-signal.SIGTERM,
    )
    assert re.findall(r"Validating.*?(\d+)/3", output) == ["1", "2", "3", "1"]
    # The program's own line would scroll a part of the bar out of Fulmen's reach.
    screen = "\n".join(left_on_screen(output.replace("FAULT term\r\n", "")))
    assert re.findall(r"Epoch (\d)/3.*?(\d+)/12", screen) == [("1", "12")], screen
    assert "interrupted.ckpt" in capfd.readouterr().err
    assert not re.search(r"Validating|\b(left|nan|inf)\b", screen), screen


@pytest.mark.parametrize("tools", ["conda", "pip"])
def test_the_scripts_leave_an_environment_of_the_users_alone(tools):
    Path("mine/conda-meta").mkdir(parents=True)
    Path("mine/pyvenv.cfg").touch()
    job = Job(ROOT / "scripts/env", "true", env={"FULMEN_TOOLCHAIN": "mine", "FULMEN_TOOLS": tools})
    assert job.finish() == 1 and "name another folder" in job.err
    assert sorted(os.listdir("mine")) == ["conda-meta", "pyvenv.cfg"]


def test_an_absent_gpu_is_explained():
    def reason(**env):
        job = scenario(env=env | {"CUDA_VISIBLE_DEVICES": ""}, trainer__accelerator="cuda")
        assert job.finish() != 0
        return job.err

    libraries = dict(re.findall(r"(\S+) => (\S+)", Job("ldd", SCENARIO).succeed().out))
    if "libtorch_cuda.so" in libraries:
        assert "CUDA finds no device" in reason()
        return
    assert "built for the CPU only" in reason()
    # A LibTorch that has the library, in a program that lacks it.
    os.mkdir("lib")
    for library in Path(libraries["libtorch_cpu.so"]).parent.glob("*.so*"):
        os.symlink(library, f"lib/{library.name}")
    Path("lib/libtorch_cuda.so").touch()
    preloaded = {
        "LD_PRELOAD": Path("lib/libtorch_cpu.so").absolute(),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    assert "the linker dropped libtorch_cuda.so" in reason(**preloaded)
