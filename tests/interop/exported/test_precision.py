"""What must stay exact in a lower precision, and what Python's autocast runs."""

from vision import datasets  # noqa: F401 (transformers imports torchvision)

# isort: split
import fulmen_export
import numpy
import pytest
import torch
import transformers
from architectures import SMALL, Call
from command import failure, fulmen, logged
from torch import nn

TRUE = "--trainer.precision=bf16_true"


def predicted(model, x, *more, given=None):
    fulmen_export.export(model, x, "net.pt2")
    numpy.savez("data.npz", x=x if given is None else given)
    fulmen("predict", "--data.predict=data.npz", *more).succeed()
    return torch.from_numpy(numpy.load("predictions.npz")["output"])


@pytest.mark.parametrize("kind", [torch.long, torch.float])
def test_ids_arrive_as_they_are(kind):
    ids = torch.tensor([1001, 1002, 1003, 1005])
    model = Call(
        lambda m, x: m.table(x.long()),
        table=nn.Embedding.from_pretrained((torch.arange(1010.0) % 8)[:, None]),
    )
    assert predicted(model, ids.to(kind), TRUE, given=ids.double()).flatten().tolist() == [1, 2, 3, 5]


@pytest.mark.parametrize("own", [False, True])
def test_a_target_is_never_rounded(own):
    head, x, y = nn.Linear(1, 1), torch.zeros(4, 1), torch.tensor([[1997.0], [1998], [2002], [2003]])
    nn.init.constant_(head.bias, 2000)
    model = Call(lambda m, x, y: nn.functional.l1_loss(m.head(x), y), head=head) if own else head
    fulmen_export.export(model, (x, y)[: 1 + own], "net.pt2")
    numpy.savez("data.npz", x=x, y=y)
    fit = [
        "fit",
        "--data.train=data.npz",
        "--data.val=data.npz",
        "--optimizer.lr=0",
        "--trainer.max_epochs=1",
    ]
    fulmen(*fit, f"--model.loss={'output' if own else 'l1'}", TRUE).succeed()
    assert logged("val_loss") == [2.5]


def test_a_cast_to_float32_and_a_fourier_transform_stay_in_float32():
    layer, x = nn.Linear(4, 4).bfloat16().float(), torch.randn(5, 4).bfloat16().float()
    model = Call(
        lambda m, x: torch.fft.irfft(torch.fft.rfft(m.layer(x))) + (m.layer(x).to(torch.float32) + 1997),
        layer=layer,
    )
    torch.testing.assert_close(predicted(model, x, TRUE), model(x), atol=0.02, rtol=0)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_rotary_cosine_is_right_at_position_2000(persistent):
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig(**SMALL))
    rotary.register_buffer("inv_freq", rotary.inv_freq, persistent=persistent)
    model = Call(
        lambda m, x: m.rotary(m.scale, x)[0] * m.scale, rotary=rotary, scale=nn.Parameter(torch.ones(8))
    )
    positions = torch.arange(1996, 2004).view(2, 4)
    torch.testing.assert_close(
        predicted(model, positions, TRUE).float(), model(positions), atol=0.005, rtol=0
    )


def test_a_value_that_overflows_an_input_is_refused():
    fulmen_export.export(nn.Linear(1, 1).half(), torch.ones(2, 1).half(), "net.pt2")
    numpy.savez("data.npz", x=[[1.0], [70000.0]])
    assert "float16 cannot hold, such as 70000" in failure("predict", "--data.predict=data.npz")


def masked(m, x):
    scores = m.layer(x)
    return scores.masked_fill(x < 0.5, torch.finfo(scores.dtype).min).softmax(1)


def scattered(m, x):
    h = m.layer(x)
    return torch.zeros(h.shape[0], 2, dtype=h.dtype).index_add(1, torch.tensor([0, 1, 1, 0]), h)


def written(m, x):
    h = m.layer(x)
    out = torch.zeros(h.shape, dtype=h.dtype)
    out.scatter_add_(1, (x > 0).long(), h)
    return torch.lerp(out, h, torch.full(h.shape, 0.25, dtype=h.dtype))


def deberta():
    config = transformers.DebertaV2Config(
        vocab_size=4, relative_attention=True, pos_att_type=["c2p", "p2c"], **SMALL
    )
    return Call(lambda m, x: m.model(x.abs().long())[0], model=transformers.DebertaV2Model(config))


@pytest.mark.parametrize("run", [masked, scattered, written, deberta])
def test_what_pythons_autocast_runs_runs_here(run):
    torch.manual_seed(0)
    model, x = (
        deberta() if run is deberta else Call(run, layer=nn.Linear(4, 4)),
        torch.randn(5, 4).clamp(-3, 3),
    )
    with torch.autocast("cpu", torch.bfloat16):
        expected = model.eval()(x).detach().float()
    for precision in ("bf16_mixed", "bf16_true"):
        output = predicted(model, x, f"--trainer.precision={precision}").float()
        torch.testing.assert_close(output, expected, atol=0.05, rtol=0.02)
