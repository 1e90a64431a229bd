"""What a real MLflow server makes of a run, directly and behind the proxies that people put before it."""

import base64
import contextlib
import http.client
import http.server
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from jobs import Job, free_port, scenario, wait_until
from mlflow import MlflowClient
from servers import LOGGED, fetch


@pytest.fixture(autouse=True, scope="module")
def nothing_leaves_this_machine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("no_proxy", "127.0.0.1,127.0.0.2")
        yield


def start_mlflow(port, *more, cwd=None):
    store = ["--backend-store-uri=sqlite:///mlflow.db", "--workers=1"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = Job(
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        *store,
        *more,
        env=env,
        cwd=cwd,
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
    scenario(trainer__run_name="version_0", **logger, **LOGGED).succeed()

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


@contextlib.contextmanager
def serving(answer, host="127.0.0.1", tls=None):
    """Gives its address. `answer` turns a request and its body into a status, headers and a body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

    with http.server.HTTPServer((host, 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http{'s' if tls else ''}://{host}:{server.server_port}"
        finally:
            server.shutdown()


class Server:
    def __init__(self, port):
        self.port, self.uri = port, f"http://127.0.0.1:{port}"
        self.client = MlflowClient(self.uri)

    def forward(self, request, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(request.command, request.path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return reply.status, {}, reply.read()

    def runs(self, name):
        experiment = self.client.get_experiment_by_name(name)
        return self.client.search_runs([experiment.experiment_id]) if experiment else []

    def has_whole_run(self, name):
        (run,) = self.runs(name)
        return (
            run.info.status == "FINISHED"
            and len(self.client.get_metric_history(run.info.run_id, "train_loss")) == 36
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    job = start_mlflow(port, "--enable-workspaces", cwd=tmp_path_factory.mktemp("mlflow"))
    Job.started.remove(job)
    yield Server(port)
    job.kill()


def fit(uri, name, env=None, close_timeout=60, **settings):
    logger = f"{{tracking_uri: '{uri}', experiment_name: {name}, close_timeout: {close_timeout}}}"
    return scenario("fit", env=env, loggers__MLFlowLogger=logger, **settings)


def test_every_name_arrives(server):
    names = {
        "a:b": "a:b",
        "損失": "損失",
        "x²": "x²",
        "T°": "T_C2__B0_",
        "a/../b": "a/_2E_./b",
        "n" * 300: None,
    }
    job = fit(server.uri, "names", model__names=str(list(names)), trainer__max_steps=3).succeed()
    (run,) = server.runs("names")
    (long,) = (name for name in run.data.metrics if name.startswith("nnn"))
    for name in names.values():
        assert [point.value for point in server.client.get_metric_history(run.info.run_id, name or long)] == [
            0,
            1,
            2,
        ]
    assert "MLFlowLogger" not in job.err


def test_a_workspace_has_its_own_runs(server, monkeypatch):
    server.client.create_workspace("team")
    fit(server.uri, "ours", {"MLFLOW_WORKSPACE": "team"}).succeed()
    assert not server.runs("ours")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team")
    assert server.has_whole_run("ours")


def test_a_deleted_run_goes_on_in_a_new_one(server):
    fit(server.uri, "deleted", trainer__max_epochs=1).succeed()
    server.client.delete_run(server.runs("deleted")[0].info.run_id)
    job = fit(server.uri, "deleted", ckpt_path="last", trainer__run_name="version_0", model__pause=0.3)
    wait_until(lambda: any(run.data.metrics for run in server.runs("deleted")))
    assert "the run was deleted" in job.err
    server.client.delete_run(server.runs("deleted")[0].info.run_id)
    assert "deliver" not in job.succeed().err
    (run,) = server.runs("deleted")
    assert run.info.status == "FINISHED" and run.data.params["width"] == "8"
    assert server.client.get_metric_history(run.info.run_id, "train_loss")[-1].step == 35

    server.client.delete_experiment(run.info.experiment_id)
    assert 'the experiment "deleted" is deleted' in fit(server.uri, "deleted", close_timeout=2).succeed().err


@pytest.mark.parametrize("status", [301, 307])
def test_credentials_follow_a_redirect_only_on_their_host(server, status):
    seen = {"first": set(), "moved": set(), "other": set()}

    def other_host(request, body):
        seen["other"].add(request.headers["Authorization"])
        return server.forward(request, body)

    def first_host(request, _):
        moved = request.path.startswith("/moved")
        seen["moved" if moved else "first"].add(request.headers["Authorization"])
        return (
            status,
            {"Location": other + request.path.removeprefix("/moved") if moved else "/moved" + request.path},
            b"",
        )

    with serving(other_host, "127.0.0.2") as other, serving(first_host) as first:
        fit(first, f"moved{status}", {"MLFLOW_TRACKING_TOKEN": "abc"}).succeed()
    assert seen == {"first": {"Bearer abc"}, "moved": {"Bearer abc"}, "other": {None}}
    assert server.has_whole_run(f"moved{status}")


def test_retry_after_is_kept(server):
    times = []

    def busy_at_first(request, body):
        times.append(time.monotonic())
        return (429, {"Retry-After": 3}, b"") if len(times) == 1 else server.forward(request, body)

    with serving(busy_at_first) as uri:
        fit(uri, "busy").succeed()
    assert times[1] - times[0] >= 3 and server.has_whole_run("busy")


def test_tls(server):
    for name in ("server", "client"):
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            f"{command} -keyout {name}.key -out {name}.crt && cat {name}.* > {name}", shell=True, check=True
        )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server")
    trusting = {"MLFLOW_TRACKING_SERVER_CERT_PATH": "server.crt"}
    insecure = {"MLFLOW_TRACKING_INSECURE_TLS": "True"}
    with serving(server.forward, tls=tls) as uri:
        assert "in MLFLOW_TRACKING_SERVER_CERT_PATH" in fit(uri, "unknown", close_timeout=1).succeed().err
        fit(uri, "trusted", trusting).succeed()
        fit(uri, "insecure", insecure).succeed()
        tls.load_verify_locations("client.crt")
        tls.verify_mode = ssl.CERT_REQUIRED
        assert "not delivered" in fit(uri, "unknown", trusting, close_timeout=1).succeed().err
        fit(uri, "mutual", trusting | {"MLFLOW_TRACKING_CLIENT_CERT_PATH": "client"}).succeed()
        for env, message in (
            (trusting | insecure, "unset one"),
            ({"MLFLOW_TRACKING_INSECURE_TLS": "yes"}, '"yes"'),
            ({"MLFLOW_TRACKING_CLIENT_CERT_PATH": "none.pem"}, '"none.pem"'),
        ):
            job = fit(uri, "unknown", env)
            assert job.finish() == 1 and message in job.err
    assert all(server.has_whole_run(name) for name in ("trusted", "insecure", "mutual")) and not server.runs(
        "unknown"
    )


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

    def doorman(request, _):
        seen.add(request.headers["Authorization"])
        return 401, {}, b""

    with serving(doorman) as uri:
        job = scenario(
            "fit", env=env | {"MLFLOW_TRACKING_URI": uri}, loggers__MLFlowLogger__close_timeout=1
        ).succeed()
    assert seen == {header} and "HTTP 401" in job.err


def test_a_password_in_the_address_is_sent_and_never_saved():
    seen = set()

    def doorman(request, _):
        seen.add(request.headers["Authorization"])
        return 401, {}, b""

    with serving(doorman) as uri:
        logger = {"tracking_uri": uri.replace("://", "://u:hunter2@"), "close_timeout": 1}
        job = scenario(
            "fit", **{f"loggers__MLFlowLogger__{name}": value for name, value in logger.items()}
        ).succeed()
    assert seen == {"Basic " + base64.b64encode(b"u:hunter2").decode()} and "hunter2" not in job.err
    assert uri in Path("runs/version_0/config.yaml").read_text()
    assert not any(b"hunter2" in file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())
