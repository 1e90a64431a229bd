"""A disk that really fills up. It is here because mounting one needs root."""

import pytest
from jobs import FULMEN, SCENARIO, Job, flags


@pytest.mark.parametrize("devices", [1, 2])
def test_earlier_files_stay_whole(devices, tmp_path):
    script = 'mkdir small && mount -t tmpfs -o size=1m none small && "$@"; echo "STATUS $?"; cp -r small kept'
    saves = "{dirpath: small, filename: '{epoch}', save_top_k: -1}"
    settings = flags(callbacks__ModelCheckpoint=saves, model__width=4096, trainer__devices=devices)
    job = Job("unshare", "--mount", "sh", "-c", script, "sh", SCENARIO, *settings).succeed()
    assert job.lines("STATUS") == [["1"]] and 'epoch=2.ckpt": No space left on device' in job.err
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == ["epoch=0.ckpt", "epoch=1.ckpt"]
    for path in (tmp_path / "kept").iterdir():
        Job(FULMEN, "inspect", path).succeed()
