"""What real TensorBoard makes of a run."""

import io
import json
import signal
import sys
import urllib.parse

from jobs import Job, free_port, scenario, wait_until
from PIL import Image
from servers import LOGGED, NAMES, fetch


def test_tensorboard_shows_every_kind_once():
    assert (
        scenario(
            model__fault="{hook: training_step, kind: kill, step: 20}",
            **LOGGED,
            callbacks__ModelCheckpoint__background=False,
        ).finish()
        == -signal.SIGKILL
    )
    assert "at step 12" in scenario(trainer__run_name="version_0", **LOGGED).succeed().err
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
