"""What real TensorBoard and a real MLflow server make of a run."""

import base64
import http.server
import io
import json
import signal
import socket
import sys
import threading
import urllib.parse
import urllib.request

import pytest
from jobs import Job, free_port, scenario, wait_until
from PIL import Image

from mlflow import MlflowClient

NAMES = ["a,b", 'say "x"', "x/y", "<b>&", "=SUM(1)", "損失"]
LOGGED = {"model__names": "[" + ", ".join(f"'{name}'" for name in NAMES) + "]", "ckpt_path": "last"}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def fetch(port, path, **query):
    try:
        with DIRECT.open(
            f"http://127.0.0.1:{port}/{path}?{urllib.parse.urlencode(query)}", timeout=20
        ) as reply:
            return reply.read()
    except OSError:
        return b""


def test_tensorboard_shows_every_kind_once():
    assert (
        scenario(
            model__fault="{hook: training_step, kind: kill, step: 20}",
            **LOGGED,
            callbacks__ModelCheckpoint__background=False,
        ).finish()
        == -signal.SIGKILL
    )
    assert "at step 12" in scenario(**LOGGED).succeed().err
    port = free_port()
    Job(sys.executable, "-m", "tensorboard.main", "--logdir=runs", "--host=127.0.0.1", f"--port={port}")

    def data(plugin, tag):
        return json.loads(fetch(port, f"data/plugin/{plugin}", run="version_0", tag=tag) or "[]")

    wait_until(lambda: data("scalars/scalars", "test_loss"), 120)
    for name in NAMES:
        assert [point[1:] for point in data("scalars/scalars", name)] == [[step, step] for step in range(36)]
    assert [sum(bucket[2] for bucket in entry[2]) for entry in data("histograms/histograms", "weights")] == [
        32
    ] * 3
    assert "&lt;b&gt;plain" in data("text/text", "remark")[0]["text"]
    query = dict(urllib.parse.parse_qsl(data("images/images", "picture")[0]["query"]))
    picture = Image.open(io.BytesIO(fetch(port, "data/plugin/images/individualImage", **query)))
    assert picture.size == (160, 160) and picture.getpixel((159, 159)) == (85, 170, 255)
    experiment = json.loads(fetch(port, "data/plugin/hparams/experiment", request="{}"))
    assert {entry["name"] for entry in experiment["hparamInfos"]} == {"lr", "note", "width"}


def start_mlflow(port):
    store = ["--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = Job(
        sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", *store, env=env
    )
    wait_until(lambda: fetch(port, "health"), 180)
    return server


@pytest.mark.timeout(600)
def test_mlflow_gets_one_whole_run_through_an_outage_and_a_resume():
    port = free_port()
    server = start_mlflow(port)
    client = MlflowClient(f"http://127.0.0.1:{port}")
    logger = {"loggers__MLFlowLogger": f"{{tracking_uri: 'http://127.0.0.1:{port}', close_timeout: 200}}"}
    job = scenario("fit", model__pause=0.5, trainer__max_epochs=2, **logger, **LOGGED)
    wait_until(lambda: any(run.data.metrics for run in client.search_runs(["1"])))
    server.kill()
    job.await_lines("WEIGHTS")
    assert "cannot deliver" in job.err
    start_mlflow(port)
    assert "not delivered" not in job.succeed().err
    scenario(**logger, **LOGGED).succeed()

    (run,) = client.search_runs(["1"])
    assert run.info.status == "FINISHED" and run.data.params["width"] == "8"
    for name in ("a_2C_b", "x/y", "_3D_SUM_28_1_29_", "損失"):
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted({(point.step, point.value) for point in history}) == [
            (step, step) for step in range(36)
        ]


def test_a_silent_server_costs_only_the_close_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        options = (
            f"{{tracking_uri: 'http://127.0.0.1:{silent.getsockname()[1]}', close_timeout: 1, max_queue: 10}}"
        )
        job = scenario("fit", loggers__MLFlowLogger=options).succeed(30)
    assert "81 values and the run's status were not delivered" in job.err


@pytest.mark.parametrize(
    ("env", "header"),
    [
        ({"MLFLOW_TRACKING_TOKEN": "abc"}, "Bearer abc"),
        (
            {"MLFLOW_TRACKING_USERNAME": "u", "MLFLOW_TRACKING_PASSWORD": "p"},
            "Basic " + base64.b64encode(b"u:p").decode(),
        ),
    ],
)
def test_credentials(env, header):
    seen = set()

    class Doorman(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add(self.headers["Authorization"])
            self.send_error(401)

    with http.server.HTTPServer(("127.0.0.1", 0), Doorman) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            uri = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{server.server_port}"}
            job = scenario("fit", env=env | uri, loggers__MLFlowLogger__close_timeout=1).succeed()
        finally:
            server.shutdown()
    assert seen == {header} and "HTTP 401" in job.err
