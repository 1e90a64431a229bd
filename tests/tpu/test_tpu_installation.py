"""Finding TorchTPU and libtpu. Whatever is amiss, the program gets an error and no abort."""

import shutil
from pathlib import Path

import pytest
from jobs import BUILD, SCENARIO, Job, flags
from on_tpu import WHEELS, failure_of, scenario_on_tpu

OTHER_LIBRARY = BUILD / "tests/libquirks.so"


def install(name, version):
    Path(f"site/{name}-{version}.dist-info").mkdir(parents=True)
    Path(f"site/{name}").mkdir()
    Path(f"site/{name}/__init__.py").touch()
    return Path(f"site/{name}").absolute()


def refusal(**env):
    return failure_of(scenario_on_tpu("fit", env=env))


def test_a_machine_without_chips_says_so_and_loads_nothing():
    job = Job("unshare", "--map-root-user", "--net", SCENARIO, "fit", *flags(trainer__accelerator="tpu"))
    assert "this machine shows no TPU" in failure_of(job)
    assert "pip install torch-tpu==0.2.0" in job.err


def test_each_fault_of_torch_tpu_is_named():
    assert "pip install torch-tpu==0.2.0" in refusal(PYTHONPATH="")
    package = install("torch_tpu", "0.3.0")
    assert "has the version 0.3.0, and Fulmen needs 0.2.0" in refusal(PYTHONPATH="site")
    Path("site/torch_tpu-0.3.0.dist-info").rename("site/torch_tpu-0.2.0.dist-info")
    assert "has no library for LibTorch 2." in refusal(PYTHONPATH="site")

    for library in Path(WHEELS, "torch_tpu").glob("csrc/common/glue_*/*.so"):
        fake = package / library.relative_to(Path(WHEELS, "torch_tpu"))
        fake.parent.mkdir(parents=True)
        shutil.copy(OTHER_LIBRARY, fake)
    assert "lacks torch_tpu::AddTpuHooks(); install it with" in refusal(PYTHONPATH="site")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("", "libtpu is not installed; install it with `pip install libtpu`"),
        ("absent.so", 'there is no file "absent.so"'),
        (__file__, "cannot load"),
        (OTHER_LIBRARY, "lacks GetPjrtApi"),
    ],
)
def test_each_fault_of_libtpu_is_named(path, message):
    assert message in refusal(TPU_LIBRARY_PATH=path)


def test_both_are_found_in_the_active_environment():
    site = Path("venv/lib/python3.13/site-packages")
    site.parent.mkdir(parents=True)
    (install("libtpu", "0.0.50") / "libtpu.so").symlink_to(BUILD / "tests/tpu/libpretend_slice.so")
    for entry in Path(WHEELS).glob("torch_tpu*"):
        Path("site", entry.name).symlink_to(entry)
    Path("site").rename(site)
    env = {"PYTHONPATH": "", "TPU_LIBRARY_PATH": "", "VIRTUAL_ENV": Path("venv").absolute()}
    job = scenario_on_tpu(
        "fit", "--callbacks.DeviceStatsMonitor={}", env=env, trainer__accelerator="auto", trainer__max_steps=1
    )
    job.succeed()
    assert "device/programs" in Path("runs/version_0/metrics.csv").read_text()


def test_auto_says_why_it_leaves_the_chips_unused():
    job = scenario_on_tpu("fit", env={"PYTHONPATH": ""}, trainer__accelerator="auto").succeed()
    assert job.err.count("this machine's tpu goes unused: TorchTPU is not installed") == 1
