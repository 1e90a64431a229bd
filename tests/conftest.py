import pytest
from jobs import Job


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Runs each test in an empty folder, and ends whatever it has left running."""
    monkeypatch.chdir(tmp_path)
    yield
    while Job.started:
        Job.started.pop().kill()
