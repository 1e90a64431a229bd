"""Models that are written in C++, in PyTorch and in ONNX Runtime."""

import pytest
import torch
from jobs import BUILD, Job


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models")
    Job(BUILD / "tests/save_models", cwd=path).succeed()
    return path


def listed(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


@pytest.mark.parametrize("name", ["resnet", "gpt", "ppo", "lstm", *(f"random{seed}" for seed in range(30))])
def test_python_gives_the_same_outputs_at_other_batch_sizes(folder, name):
    program, expected = torch.export.load(folder / f"{name}.pt2"), torch.load(folder / f"{name}.pt")
    torch.testing.assert_close(dict(program.state_dict), dict(expected["weights"]), rtol=0, atol=0)
    for inputs, outputs in expected["calls"]:
        torch.testing.assert_close(listed(program.module()(*inputs)), listed(outputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["resnet", "gpt", "ppo"])
def test_onnx_runtime_does_too(folder, name):
    import onnxruntime  # After torch, which needs a newer C++ runtime than the system's.

    torch.onnx.export(torch.export.load(folder / f"{name}.pt2"), f="net.onnx")
    session = onnxruntime.InferenceSession("net.onnx")
    for [x], outputs in torch.load(folder / f"{name}.pt")["calls"]:
        got = [torch.from_numpy(array) for array in session.run(None, {"x": x.numpy()})]
        torch.testing.assert_close(got, listed(outputs), rtol=0, atol=1e-5)
