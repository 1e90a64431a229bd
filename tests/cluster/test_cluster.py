"""The same program under real srun, torchrun and mpirun, on the two nodes of slurm-testbed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import BUILD, FULMEN, ROOT, SCENARIO, Job, flags, reported, scenario, wait_until

TESTBED = Path(__file__).with_name("slurm-testbed")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
FOUR_TASKS = ["srun", "--nodes=2", "--ntasks-per-node=2"]


@pytest.fixture(scope="module")
def on_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("testbed")
    subprocess.run([TESTBED, "up", folder], check=True, timeout=120)
    yield lambda *command: Job(TESTBED, "run", folder, "env", "OMP_NUM_THREADS=1", *command)
    subprocess.run([TESTBED, "down", folder], check=True, timeout=60)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """What four local ranks give with each transport; they add in different orders."""
    results = {}
    for transport in ("auto", "gloo"):
        env = {"FULMEN_TRANSPORT": transport, "OMP_NUM_THREADS": 1}
        results[transport] = outcome(
            scenario(env=env, cwd=tmp_path_factory.mktemp("local"), trainer__devices=4).succeed().out
        )
    return results


def outcome(text):
    return reported(text, "WEIGHTS"), reported(text, "RESULT")


def log():
    return Path("log").read_text() if Path("log").exists() else ""


def test_srun_with_a_disk_for_each_node(on_head, local):
    Path("node1").mkdir()
    Path("node2").mkdir()
    command = [
        *FOUR_TASKS,
        "--gres=gpu:2",
        "sh",
        "-c",
        'cd "$SLURMD_NODENAME" && exec "$@"',
        "sh",
        SCENARIO,
        "--ckpt_path=last",
        "--callbacks.ModelCheckpoint.save_last",
    ]
    on_head(*command, *flags(trainer__max_steps=4, trainer__run_name="shared")).succeed()
    job = on_head(*command, *flags(trainer__network_interface="eth0", trainer__run_name="shared")).succeed()
    assert (
        "found SLURM (SLURM_STEP_NUM_TASKS is set): 4 ranks on 2 nodes" in job.err and "at step 4" in job.err
    )
    assert job.lines("WEIGHTS") == local["gloo"][0] and job.lines("RESULT")
    assert job.lines("PREPARED") == [["0"], ["0"], ["1"], ["1"]] and not any(Path("node2").iterdir())


def test_two_jobs_at_once_give_the_local_result(on_head, local):
    jobs = [on_head(*FOUR_TASKS, how, SCENARIO) for how in ("--distribution=block", "--distribution=cyclic")]
    assert [outcome(job.succeed().out) for job in jobs] == [local["gloo"]] * 2


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_one_task_for_each_node(on_head, local, strategy):
    settings = flags(trainer__devices=2, trainer__num_nodes=2, trainer__strategy=strategy)
    job = on_head("srun", "--nodes=2", "--ntasks-per-node=1", SCENARIO, *settings).succeed()
    assert outcome(job.out) == (local["gloo"][0], local["gloo"][1] * (2 if strategy == "ddp_spawn" else 1))


def test_an_allocation_without_srun_starts_its_own_ranks(on_head, local):
    assert (
        outcome(on_head("salloc", "--ntasks=4", SCENARIO, "--trainer.devices=4").succeed().out)
        == local["auto"]
    )


@pytest.mark.parametrize(
    ("start", "typed", "ranks"),
    [
        ("srun -n2 --pty bash", "./train", 1),
        ("srun -n2 --pty bash", "setsid -w ./train", 1),
        ("srun -n2 --pty bash", "srun --overlap -n2 ./train", 2),
        ("srun -n2 --pty bash", "srun --overlap -n2 --unbuffered sh -c './train; exit'", 2),
        ("salloc -n2 srun --interactive --preserve-env --pty bash", "srun -n2 ./train", 2),
        ("srun -n2 --pty ./train", "", 2),
    ],
)
def test_interactive_shells(on_head, start, typed, ranks):
    Path("train").symlink_to(SCENARIO)
    # The keyboard stays open until the job has ended.
    keyboard = 'mkfifo keys && exec 3<>keys && echo "$2; exit" >&3 && exec script -qec "$1" /dev/null <keys'
    job = on_head("sh", "-c", keyboard, "sh", start, typed).succeed(60)
    assert ("2 ranks on 1 node" in job.out) == (ranks == 2) and "RESULT" in job.out
    assert len(list(Path("runs").iterdir())) == 1


def test_a_conflict_gives_the_right_lines(on_head):
    job = on_head(*FOUR_TASKS, SCENARIO, "--trainer.devices=4")
    assert job.finish(30) != 0
    assert "started 4 ranks on 2 nodes, 2 on this one" in job.err and "#SBATCH --ntasks-per-node=4" in job.err


def test_mpirun(on_head, local):
    job = on_head("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 4, SCENARIO).succeed()
    assert outcome(job.out) == local["auto"] and "found Open MPI" in job.err


@pytest.mark.parametrize("interface", ["", "eth0", "lo", "none0"])
def test_a_communicator_across_two_hosts_needs_no_address(on_head, interface):
    library = [f"-L{BUILD}/src/frontends/c", f"-Wl,-rpath,{BUILD}/src/frontends/c", "-lfulmen_c"]
    Job("mpicc", f"-I{ROOT}/include", ROOT / "tests/solvers/same_data.c", *library, "-o", "solver").succeed()
    Path("config.yaml").write_text(
        f"model: {{file: {ROOT}/tests/fixtures/exported/block.pt2, loss: mse}}\nseed: 0\n"
        "model.derive_evaluation: true\n"
        f"trainer: {{accelerator: cpu, network_interface: '{interface}'}}"
    )
    # Each of the two groups has a rank on each host.
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 4, "./solver"]
    job = on_head("salloc", "--nodes=2", "--ntasks-per-node=2", *mpirun)
    if interface in ("lo", "none0"):
        cause = "cannot reach rank 0 at 127.0.0.1" if interface == "lo" else "none0 has no address"
        assert job.finish() != 0 and cause in job.err, job.err
        return
    assert "secret" not in job.succeed().err  # The communicator has carried one.
    shown = Job(FULMEN, "inspect", "--all", "c-1.ckpt").succeed().out
    assert "world_size: 2" in shown and "global_step: 20" in shown


@pytest.mark.parametrize("binding", ["hwthread", "none"])
def test_mpiruns_binding_is_named(on_head, binding):
    assert len(os.sched_getaffinity(0)) > 1
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", binding, "-n", 1]
    job = on_head("env", "-u", "OMP_NUM_THREADS", *mpirun, SCENARIO).succeed()
    assert ("mpirun has bound each rank to 1 core" in job.err) == (binding != "none")


@pytest.mark.parametrize("older", [False, True])
def test_kubeflows_pods_on_two_hosts(on_head, local, older):
    def pod(number):
        env = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": number}
        env |= {"PET_MASTER_ADDR": "node1", "PET_MASTER_PORT": 29411}
        if older:
            env = {
                "RANK": number,
                "WORLD_SIZE": 2,
                "MASTER_ADDR": ["localhost", "node1"][number],
                "MASTER_PORT": 29412,
            }
            env |= {"KUBERNETES_SERVICE_HOST": "unused", "HOSTNAME": ["job-master-0", "job-worker-0"][number]}
        start = [
            "srun",
            "--ntasks=1",
            f"--nodelist=node{number + 1}",
            "env",
            *(f"{k}={v}" for k, v in env.items()),
        ]
        return on_head(
            *start, SCENARIO, *flags(trainer__timeout=30, trainer__devices=2, trainer__num_nodes=2)
        )

    jobs = [pod(0), pod(1)]
    assert outcome("".join(job.succeed().out for job in jobs)) == local["gloo"]


def test_torchruns_virtual_local_rank(on_head):
    job = on_head(*TORCHRUN, "--nproc-per-node=3", "--virtual-local-rank", SCENARIO, "fit").succeed()
    assert [line[:3] for line in job.lines("PLACE")] == [[str(rank), str(rank), "0"] for rank in range(3)]
    assert job.lines("PREPARED") == [["0"]]


def srun_torchrun(*more):
    torchrun = [
        *TORCHRUN,
        "--nnodes=2",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=node1:29401",
        *more,
    ]
    return ["srun", "--nodes=2", "--ntasks-per-node=1", *torchrun, str(SCENARIO), "--model.pause=0.5"]


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_a_signal_that_reaches_torchrun_and_its_ranks_leaves_a_checkpoint(on_head, name):
    job = on_head(*srun_torchrun(), "--trainer.max_epochs=100")
    job.await_lines("TRAINING", 4)
    on_head("scancel", f"--signal={name}", "--state=RUNNING").succeed()
    assert job.finish(60) != 0 and list(Path("runs").glob("*/checkpoints/interrupted.ckpt")), job.err
    assert "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1" in job.err


def test_torchrun_is_requeued_with_the_documented_flag(on_head, local):
    flag = re.search(r"--signals-to-handle=[\w,]+", (ROOT / "docs/reference/launchers.md").read_text())[0]
    sbatch = ["sbatch", "--parsable", "--output=log", "--open-mode=append", "--requeue", "--nodes=2"]
    job = on_head(*sbatch, "--wrap", " ".join(srun_torchrun(flag))).succeed().out.strip()
    wait_until(lambda: len(reported(log(), "TRAINING")) == 4)
    on_head("scancel", "--signal=USR1", job).succeed()
    wait_until(lambda: reported(log(), "RESULT"), 240)
    assert (
        log().count("resuming from") == 1
        and "interrupted.ckpt" in log()
        and "would kill torchrun" not in log()
    )
    assert outcome(log())[1] == local["gloo"][1]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun(on_head, local, nodes, restart):
    kill = "--model.fault={hook: training_step, kind: kill, once: struck, rank: 3, step: 4}"
    fault = [kill] if restart else []
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=7", "--max-restarts=3"]
    torchrun = [*TORCHRUN, f"--nnodes={nodes}", f"--nproc-per-node={4 // nodes}", *rendezvous]
    job = on_head(
        "srun", f"--nodes={nodes}", "--ntasks-per-node=1", "--nodelist=node1", *torchrun, SCENARIO, *fault
    )
    weights, result = local["auto" if nodes == 1 else "gloo"]
    job.succeed(240)
    assert "found torchrun" in job.err and ("resuming from" in job.err) == restart
    assert all(line in job.lines("WEIGHTS") for line in weights)  # Ranks that were stopped print theirs too.
    assert job.lines("RESULT") == result and len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize("array", [False, True])
def test_the_documented_script_is_requeued_once(on_head, local, array):
    Path("train.sbatch").write_text(
        re.search(r"```bash\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)[1]
    )
    Path("train").symlink_to(SCENARIO)
    # An array task gets the signal at one rank only, and the other job at all ranks, as SLURM sends it.
    slow = (
        "--model.fault={hook: training_step, kind: usr1, once: struck, rank: 3, step: 4}"
        if array
        else "--model.pause=0.5"
    )
    submit = on_head(
        "sbatch", "--parsable", "--output=log", *(["--array=3"] if array else []), "train.sbatch", slow
    )
    job = submit.succeed().out.strip() + ("_3" if array else "")

    if not array:
        wait_until(lambda: len(reported(log(), "TRAINING")) == 4)
        on_head("scancel", "--signal=USR1", job).succeed()
    wait_until(lambda: reported(log(), "RESULT"), 240)
    assert log().count(f"requeueing job {job}\n") == 1 and log().count("resuming from") == 1
    weights, result = outcome(log())
    assert all(line in weights for line in local["gloo"][0]) and result == local["gloo"][1]
    assert [path.name for path in Path("runs").iterdir()] == [f"slurm_{job}"]


def test_the_tasks_of_an_array_share_a_sweep(on_head):
    plan = "monitor: minimize(val_loss)\ngrid: {model.lr: [0.001, 0.003, 0.01, 0.03]}\n"
    Path("sweep.yaml").write_text(plan + "halving: {factor: 2, min_epochs: 1}")
    command = f"{SCENARIO} sweep sweep.yaml --model.pause=0.05"
    on_head("sbatch", "--array=0-1", "--output=task%a", "--wrap", command).succeed()
    logs = [Path("task0"), Path("task1")]
    wait_until(
        lambda: all(log.exists() and re.search("The best is|other tasks", log.read_text()) for log in logs)
    )
    started = [log.read_text().count("starting") for log in logs]
    assert min(started) > 0 and sum(started) == 4 + 2 + 1
    alone = scenario("sweep", "sweep.yaml", "--sweep.name=alone", env={"OMP_NUM_THREADS": 1}).succeed().out
    assert any(alone.replace("/alone/", "/sweep/") in log.read_text() for log in logs)


def test_a_node_that_is_cut_off_is_named(on_head):
    job = on_head(
        *FOUR_TASKS, SCENARIO, *flags(model__pause=0.1, trainer__max_epochs=1000, trainer__timeout=8)
    )
    job.await_lines("TRAINING", 4)
    on_head("ip", "link", "set", "node2", "nomaster").succeed()
    try:
        wait_until(lambda: "past the timeout" in job.err, 20)
    finally:
        on_head("ip", "link", "set", "node2", "master", "br0").succeed()
    assert job.finish() != 0
    assert "for ranks 2, 3 (stopped or cut off), which is past the timeout" in job.err
