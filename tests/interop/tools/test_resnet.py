"""The finetuning example, on the published weights."""

import re
import urllib.request

import pytest
import torch
from jobs import BUILD, ROOT, Job

WEIGHTS = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"


@pytest.mark.timeout(900)
def test_resnet_starts_as_in_pytorch_and_learns():
    urllib.request.urlretrieve(WEIGHTS, "model.safetensors")
    job = Job(BUILD / "examples/resnet", "model.safetensors").succeed(600)
    expected = torch.load(ROOT / "tests/fixtures/reference/resnet18-scores.pt")
    torch.testing.assert_close(torch.load("runs/resnet-probe.pt"), expected, atol=1e-4, rtol=0)
    assert float(re.search(r"Accuracy: ([\d.]+)%", job.out)[1]) > 80
