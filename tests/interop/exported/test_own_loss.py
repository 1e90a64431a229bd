"""`loss: output`, against PyTorch."""

from vision import datasets  # noqa: F401 (transformers imports torchvision)

# isort: split
import copy

import fulmen_export
import numpy
import pytest
import torch
import transformers
from architectures import SMALL, Call
from command import failure, fulmen, logged, saved
from jobs import flags
from torch import nn
from torch.nn import functional

FIT = ["fit", "--model.loss=output", "--data.train=data.npz", "--data.val=data.npz", "--data.shuffle=false"]
FIT += ["--optimizer.name=SGD", "--optimizer.lr=0.1", "--trainer.max_epochs=1"]
SPLITS = [
    flags(trainer__accumulate_grad_batches=4),
    flags(trainer__devices=2, trainer__accumulate_grad_batches=2),
]


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=20, use_cache=False, **SMALL | options)
    )


def rows_of_labels():
    """The rows have ten labels that count, one, none and five."""
    x = torch.randint(20, (4, 10), generator=torch.Generator().manual_seed(0))
    y = x.masked_fill(torch.arange(10) < torch.tensor([[0], [9], [10], [5]]), -100)
    numpy.savez("data.npz", x=x, y=y)
    return x, y


def expect_one_large_batch(model, loss, splits=SPLITS, more=()):
    model = copy.deepcopy(model)
    loss(model).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    for split in splits:
        fulmen(*FIT, "--data.batch_size=1", *split, *more).succeed()
        torch.testing.assert_close(saved()["state_dict"], dict(model.state_dict()))
        assert logged("val_loss") == pytest.approx([loss(model.eval()).item()], rel=1e-5)


def test_a_llama_is_weighed_by_the_labels_that_count():
    model, (x, y) = llama(), rows_of_labels()
    fulmen_export.export(model, (x,), "net.pt2", kwargs={"labels": y})
    expect_one_large_batch(model, lambda trained: trained(x, labels=y).loss)


def tagger(loss):
    torch.manual_seed(0)
    return Call(lambda m, x, y: loss(m, m.table(x).flatten(0, 1), y.flatten()), table=nn.Embedding(20, 20))


def masked_mean(m, scores, y):
    each = functional.cross_entropy(scores, y, reduction="none")
    return each.sum() / (y != -100).sum().clamp(min=1)


def without_autocast(m, scores, y):
    with torch.autocast("cpu", enabled=False):
        return functional.cross_entropy(scores.float(), y)


LOSSES = {
    "class weights": lambda m, scores, y: functional.cross_entropy(scores, y, torch.arange(1.0, 21)),
    "another class ignored": lambda m, scores, y: functional.nll_loss(scores, y.clamp(min=0), ignore_index=0),
    "masked mean": masked_mean,
    "mean of all": lambda m, scores, y: functional.cross_entropy(scores, y, reduction="none").mean(),
    "region": without_autocast,
    "mean of losses": lambda m, s, y: torch.stack(
        [masked_mean(m, s, y), functional.cross_entropy(2 * s, y)]
    ).mean(),
    "missing targets": lambda m, scores, y: scores[:, 0].square().masked_fill(y < 0, torch.nan).nanmean(),
    "weight decay": lambda m, scores, y: 2 * masked_mean(m, scores, y) + m.table.weight.square().mean(),
    "beside accuracy": lambda m, scores, y: (
        (scores.argmax(1) == y).float().mean(),
        masked_mean(m, scores, y),
    ),
    "under its key": lambda m, scores, y: {
        "penalty": scores.square().mean(),
        "loss": masked_mean(m, scores, y),
    },
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_mean_is_found_and_weighed(name):
    model, (x, y) = tagger(LOSSES[name]), rows_of_labels()
    fulmen_export.export(model, (x, y), "net.pt2")
    key = {"beside accuracy": 1, "under its key": "loss"}.get(name, ())
    expect_one_large_batch(model, lambda trained: trained(x, y)[key], SPLITS[1:])


def test_a_decomposed_loss_is_weighed_too():
    model, (x, y) = tagger(lambda m, scores, y: functional.cross_entropy(scores, y)), rows_of_labels()
    shapes = [[{0: torch.export.Dim.DYNAMIC}] * 2]
    program = torch.export.export(model, (x, y), dynamic_shapes=tuple(map(tuple, shapes)))
    torch.export.save(program.run_decompositions(), "net.pt2")
    expect_one_large_batch(model, lambda trained: trained(x, y), SPLITS[:1], ["--model.derive_evaluation"])


@pytest.mark.parametrize(
    ("loss", "message", "remedy"),
    [
        (
            lambda m, s, y: (s.square().mean(), masked_mean(m, s, y)),
            "nothing says which is its loss",
            "loss_output=1",
        ),
        (lambda m, s, y: masked_mean(m, s, y) + s.square().mean(), "adds up means of", "loss_weight=labels"),
        (
            lambda m, s, y: masked_mean(m, s, y).exp(),
            "does not show what its loss is a mean of",
            "loss_weight=samples",
        ),
    ],
)
def test_what_the_model_does_not_show_is_asked_for(loss, message, remedy):
    fulmen_export.export(tagger(loss), rows_of_labels(), "net.pt2")
    command = [*FIT, "--data.batch_size=1", *SPLITS[0]]
    assert message in failure(*command)
    fulmen(*command, f"--model.{remedy}").succeed()


def test_ranks_whose_terms_have_other_proportions_are_refused():
    model = tagger(lambda m, scores, y: masked_mean(m, scores, y) + scores.square().mean())
    fulmen_export.export(model, rows_of_labels(), "net.pt2")
    assert "adds up means of" in failure(*FIT, "--data.batch_size=2", "--trainer.devices=2")


def bart():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(vocab_size=20, dropout=0, use_cache=False, **sizes)
    # In training, it drops layers by a random number, which no export can hold.
    return Call(lambda m, x, y: m.model(x, labels=y).loss, model=transformers.BartForCausalLM(config).eval())


def shifting(m, x, y):
    return functional.cross_entropy(m.head(m.table(x))[:, :-1].mT, y[:, 1:])


def zero_head():
    model = Call(shifting, table=nn.Embedding(20, 8), head=nn.Linear(8, 20, bias=False))
    nn.init.zeros_(model.head.weight)
    return model


@pytest.mark.parametrize(
    ("make", "shifts"),
    [
        (bart, False),
        (lambda: Call(lambda m, x, y: m.model(x, labels=y).loss, model=llama()), True),
        (zero_head, True),
    ],
)
def test_whether_a_model_shifts_its_labels_is_found_out(make, shifts):
    model, tokens = make(), torch.randint(20, (33,))
    x, y = tokens[:-1].view(4, 8), tokens[1:].view(4, 8)
    fulmen_export.export(model, (x, y), "net.pt2")
    numpy.save("tokens.npy", tokens)
    more = ["--data.train=tokens.npy", "--data.val=tokens.npy", "--data.tokens.length=8"]
    expect_one_large_batch(model, lambda trained: trained(x, x if shifts else y), SPLITS[:1], more)


def test_a_loss_that_skips_its_first_label_does_not_pass_for_a_shifted_one():
    model = Call(
        lambda m, x, y: functional.cross_entropy(m.table(x)[:, 1:].mT, y[:, 1:]), table=nn.Embedding(20, 20)
    )
    fulmen_export.export(model, rows_of_labels(), "net.pt2")
    numpy.save("tokens.npy", torch.randint(20, (41,)))
    assert "--model.shifts_labels" in failure(*FIT, "--data.train=tokens.npy", "--data.tokens.length=10")
