"""What `fulmen export` writes, against PyTorch's model with the checkpoint's weights."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import fulmen_export
import numpy
import pandas
import pytest
import safetensors.torch
import torch
import transformers
from architectures import ARCHITECTURES, SMALL, Call
from command import logged, newest_run
from jobs import FULMEN, ROOT, Job
from PIL import Image
from torch import nn

AUTO = torch.export.Dim.AUTO
MSE = ["--model.loss=mse", "--data.train=data.npz", "--data.val=data.npz"]


def command(*words):
    return Job(FULMEN, *words).succeed()


def fit(*words):
    command("fit", "--trainer.accelerator=cpu", "--seed=0", "--trainer.max_epochs=2", *words)


def export(*words):
    return Job(FULMEN, "export", "--config", newest_run() / "config.yaml", *words)


def exported(*words):
    job = export("--output=trained.pt2", *words).succeed()
    assert "arning" not in job.err
    return torch.export.load("trained.pt2").module()


def description():
    extra = {"fulmen.json": ""}
    torch.export.load("trained.pt2", extra_files=extra)
    return json.loads(extra["fulmen.json"])


def best_weights():
    path = json.loads((newest_run() / "run.json").read_text())["best"]["path"]
    return torch.load(newest_run() / path)["state_dict"]


def regression(shape=(4,), mean=0.0):
    torch.manual_seed(0)
    x = torch.randn(64, *shape, dtype=torch.float64)
    x, y = 3 * x + mean, 50 + 10 * x.flatten(1)[:, :2]
    numpy.savez("data.npz", x=x, y=y)
    return x, y


def with_norm():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))


def plain_export(model, inputs, path="net.pt2"):
    sizes = torch.export.ShapesCollection()
    for tensor in inputs:
        sizes[tensor] = {0: AUTO}
    torch.export.save(torch.export.export(model, tuple(inputs), dynamic_shapes=sizes), path)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["--callbacks.EMAWeightAveraging.decay=0.9"],
        ["--callbacks.ModelPruning.amount=0.3"],
        ["--trainer.devices=2", "--trainer.shard=optimizer", "--trainer.compile"],
        ["--trainer.precision=fp64"],
        ["--optimizer.lr=3", "--trainer.max_epochs=6", "--data.batch_size=8"],
    ],
)
def test_the_file_scores_what_the_best_validation_did(more):
    x, y = regression(mean=20)
    fulmen_export.export(with_norm(), (torch.ones(2, 4),), "net.pt2")
    fit("--model.file=net.pt2", "--model.standardize", *MSE, *more)
    Path("data.npz").unlink()
    got = exported()(x.float())
    assert got.dtype == (torch.float64 if "fp64" in str(more) else torch.float32)
    assert (got - y).square().mean().item() == pytest.approx(min(logged("val_loss")), rel=1e-4)
    assert str(Path.cwd()).encode() not in Path("trained.pt2").read_bytes()


def test_a_view_of_bits_keeps_its_type_after_a_fit_in_float64():
    class Bits(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.full([2], 0x40000000, dtype=torch.int32).view(torch.float32)

    x, _ = regression()
    fulmen_export.export(Bits(4, 2), (torch.ones(2, 4),), "net.pt2")
    fit("--model.file=net.pt2", "--trainer.precision=fp64", *MSE)
    weights = best_weights()
    torch.testing.assert_close(exported()(x), 2 * (x @ weights["weight"].T + weights["bias"]))


@pytest.mark.parametrize(("mean", "kind"), [(20, torch.float32), (1.7e9, torch.float64)])
def test_an_mlp_takes_and_gives_the_users_units(mean, kind):
    x, y = regression((2, 3), mean)
    fit("--model.mlp=[8]", "--model.standardize", *MSE)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)).double()
    model.load_state_dict(best_weights())
    scaled = (x - x.mean((0, 2), keepdim=True)) / x.std((0, 2), keepdim=True, correction=0)
    expected = model(scaled.flatten(1)) * y.std(0, correction=0) + y.mean(0)
    deployed = exported()
    assert torch.export.load("trained.pt2").example_inputs[0][0].dtype == kind
    if kind == torch.float64:
        with pytest.raises(RuntimeError, match="dtype"):
            deployed(x.float())
    for samples in (1, 64):
        torch.testing.assert_close(deployed(x[:samples].to(kind)), expected[:samples].float())
    command("predict", "--model.file=trained.pt2", "--data.predict=data.npz")
    torch.testing.assert_close(torch.from_numpy(numpy.load("predictions.npz")["output"]), expected.float())


def test_the_manual_leads_from_a_table_to_python_and_onnx():
    random = numpy.random.default_rng(0)
    table = pandas.DataFrame(
        {
            "area": numpy.where(random.random(60) < 0.2, numpy.nan, random.normal(80, 20, 60)),
            "roof": random.choice(["flat", "tiles", "straw", None], 60),
            "zone": random.choice([10, 20, 0], 60),
            "district": random.choice(["north", "east", "west"], 60),
        }
    )
    table.to_csv("houses.csv", index=False)
    table.loc[:1, ["area", "roof", "zone"]] = [[80, "flat", 10], [numpy.nan, "tiles", 20]]
    table.loc[2, ["roof", "zone"]] = "glass", 1
    table[["zone", "roof", "area"]].to_csv("new.csv", index=False)
    data = ["--data.train=houses.csv", "--data.target=district", "--data.prepare", "--data.categories=[zone]"]
    fit("--model.mlp=[8]", "--model.loss=cross_entropy", "--data.val_fraction=0.2", *data)
    command("predict", "--data.predict=new.csv", "--output=of_run.csv")
    export("--output=trained.pt2").succeed()
    shutil.rmtree("runs")
    assert description()["categories"]["zone"] == {"0": 0, "10": 10, "20": 20}

    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S):
        exec(block, names)
    of_run = pandas.read_csv("of_run.csv")
    assert names["names"] == list(of_run["prediction"][:2])
    for logits in (names["model"](names["x"]).detach(), torch.from_numpy(names["logits"])):
        numpy.testing.assert_allclose(logits.softmax(1), of_run.iloc[:2, 1:], atol=1e-6)
    command("predict", "--model.file=trained.pt2", "--data.predict=new.csv", "--output=of_file.csv")
    pandas.testing.assert_frame_equal(pandas.read_csv("of_file.csv"), of_run, atol=1e-6)


def in_one_tensor(m, *inputs):
    outputs = m.inner(*inputs)
    if isinstance(outputs, dict):
        return outputs["sum"] + outputs["rough"]
    return torch.utils._pytree.tree_leaves(outputs)[0].flatten(1)


@pytest.mark.parametrize("name", ["dropouts", "norms", "recurrent", "regions", "resnet", "bert"])
@pytest.mark.parametrize("modes", ["both", "training", "two files"])
def test_any_kind_of_file_gives_the_model_in_evaluation(name, modes):
    torch.manual_seed(0)
    inner, inputs_for = ARCHITECTURES[name]()
    model = Call(in_one_tensor, inner=inner)
    inputs = inputs_for(4, 5)
    more = {
        "both": [],
        "training": ["--model.derive_evaluation"],
        "two files": ["--model.evaluation_file=eval.pt2"],
    }
    if modes == "both":
        fulmen_export.export(model, tuple(inputs), "net.pt2")
    else:
        plain_export(model, inputs)
        plain_export(model.eval(), inputs, "eval.pt2")
    arrays = {f"x{i}": tensor for i, tensor in enumerate(inputs)}
    numpy.savez("data.npz", y=torch.zeros_like(model(*inputs)), **arrays)
    fit("--model.file=net.pt2", f"--data.inputs=[{','.join(arrays)}]", *MSE, *more[modes])
    model.eval().load_state_dict(best_weights())
    export("--output=trained.pt2").succeed()
    inputs = inputs_for(3, 5)
    torch.testing.assert_close(torch.export.load("trained.pt2").module()(*inputs), model(*inputs))


def test_a_language_model_loses_its_labels_and_keeps_its_free_sizes_and_ties():
    config = transformers.LlamaConfig(vocab_size=20, use_cache=False, tie_word_embeddings=True, **SMALL)
    model = transformers.LlamaForCausalLM(config)
    x = torch.randint(20, (4, 10))
    inputs = {"input_ids": x, "labels": x.clone()}
    fulmen_export.export(model, (), "net.pt2", dict.fromkeys(inputs, (AUTO, AUTO)), inputs)
    numpy.savez("data.npz", x=x, y=x)
    fit("--model.file=net.pt2", "--model.loss=output", "--data.train=data.npz", "--data.val=data.npz")
    model.eval().load_state_dict(best_weights())
    other = torch.randint(20, (3, 7))
    torch.testing.assert_close(exported()(input_ids=other), model(other).logits)
    stored = [name for name in zipfile.ZipFile("trained.pt2").namelist() if "/weight_" in name]
    assert len(stored) == len(list(model.parameters()))


def test_a_model_with_pytorchs_own_loss_loses_its_target():
    def run(m, x, y):
        output = m.layer(x)
        return nn.functional.mse_loss(output, y), output

    x, _ = regression()
    model = Call(run, layer=nn.Linear(4, 2))
    fulmen_export.export(model, (torch.ones(2, 4), torch.ones(2, 2)), "net.pt2")
    fit("--model.file=net.pt2", *MSE, "--model.loss=output")
    model.load_state_dict(best_weights())
    torch.testing.assert_close(exported()(x.float()), model.layer(x.float()))
    assert "arning" not in command("predict", "--model.file=trained.pt2", "--data.predict=data.npz").err


def test_images_are_normalized_once():
    pixels = torch.randint(256, (6, 8, 8, 3), dtype=torch.uint8)
    for i, image in enumerate(pixels):
        Path("images", "ab"[i // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(f"images/{'ab'[i // 3]}/{i}.png")
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    fulmen_export.export(model, (torch.ones(2, 3, 8, 8),), "net.pt2")
    images = [
        "--data.train=images",
        "--data.val=images",
        "--data.images.size=8",
        "--data.images.crop_fraction=1",
    ]
    fit("--model.file=net.pt2", "--model.loss=cross_entropy", "--trainer.channels_last", *images)
    model.load_state_dict(best_weights())
    x = pixels.permute(0, 3, 1, 2) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = model((x - mean) / deviation).detach()
    torch.testing.assert_close(exported()(x), expected)
    assert description()["classes"] == ["a", "b"]
    command("predict", "--model.file=trained.pt2", "--data.predict=images")
    torch.testing.assert_close(torch.from_numpy(numpy.load("predictions.npz")["output"]), expected)


def test_a_series_has_its_gaps_filled_on_any_grid():
    u = 280 + torch.randn(12, 6, 6, dtype=torch.float64)
    u[:, 0, 0] = torch.nan
    numpy.savez("data.npz", u=u)
    model = nn.Conv2d(2, 1, 3, padding=1)
    fulmen_export.export(model, (torch.ones(2, 2, 6, 6),), "net.pt2", [(AUTO, None, AUTO, AUTO)])
    fit("--model.file=net.pt2", "--model.standardize", "--data.inputs=[u]", "--data.window.past=2", *MSE)
    command("predict", "--model.file=net.pt2", "--data.predict=data.npz")
    expected = torch.from_numpy(numpy.load("predictions.npz")["output"]).float()
    deployed = exported()
    torch.testing.assert_close(deployed(u[None, :2].float()), expected[:1])
    torch.testing.assert_close(deployed(u[None, :2, :4, :5].float())[..., :3, :4], expected[:1, :, :3, :4])
    command("predict", "--model.file=trained.pt2", "--data.predict=data.npz", "--output=again.npz")
    torch.testing.assert_close(torch.from_numpy(numpy.load("again.npz")["output"]).float(), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16_true"])
def test_the_weights_alone_may_be_just_the_trained_ones(precision):
    regression()
    fulmen_export.export(with_norm(), (torch.ones(2, 4),), "net.pt2")
    fit("--model.file=net.pt2", "--model.freeze=[0.*,1.*]", f"--trainer.precision={precision}", *MSE)
    export("--output=all.safetensors").succeed()
    export("--output=few.safetensors", "--only_trained").succeed()
    everything, few = map(safetensors.torch.load_file, ["all.safetensors", "few.safetensors"])
    torch.testing.assert_close(everything, dict(best_weights()), check_dtype=False, rtol=0, atol=0)
    assert set(few) == {"4.weight", "4.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}


def test_a_run_that_began_from_another_gives_its_own_weights():
    x, y = regression()
    fit("--model.mlp=[8]", *MSE)
    origin = next(newest_run().glob("checkpoints/*.ckpt"))
    shutil.copy(origin, "origin.ckpt")
    fit("--model.mlp=[8]", *MSE, "--ckpt_path=origin.ckpt", "--trainer.max_epochs=9", "--optimizer.lr=0.1")
    own = min(logged("val_loss"))
    assert (exported()(x.float()) - y).square().mean().item() == pytest.approx(own, rel=1e-5)
    command("predict", "--config", newest_run() / "config.yaml", "--data.predict=data.npz")
    assert ((numpy.load("predictions.npz")["output"] - y.numpy()) ** 2).mean() == pytest.approx(own, rel=1e-5)
    torch.testing.assert_close(
        exported("--ckpt_path=origin.ckpt").state_dict(), torch.load(origin)["state_dict"]
    )


def test_an_export_that_would_lose_something_is_refused():
    regression()
    fulmen_export.export(with_norm(), (torch.ones(2, 4),), "net.pt2")
    fit("--model.file=net.pt2", "--model.standardize", *MSE)
    shutil.copy("net.pt2", "other.pt2")
    for words, message in [
        (["--output=./net.pt2"], "would overwrite"),
        (["--output=other.pt2"], "would overwrite"),
        (["--output=net.onnx"], "ends in .pt2 or .safetensors"),
        (["--output=a.pt2", "--only_trained"], "needs all weights"),
        (["--output=a.pt2", "--ckpt_path=missing.ckpt"], "missing.ckpt"),
    ]:
        job = export(*words)
        assert job.finish() != 0 and message in job.err
    export("--output=trained.pt2").succeed()
    job = Job(FULMEN, "fit", "--model.file=trained.pt2", "--model.standardize", *MSE)
    assert job.finish() == 1 and "leave model.standardize out" in job.err
    checkpoint = next(newest_run().glob("checkpoints/*.ckpt"))
    job = Job(
        FULMEN,
        "predict",
        "--model.file=trained.pt2",
        f"--model.weights={checkpoint}",
        "--data.predict=data.npz",
    )
    assert job.finish() == 1 and "without preprocessing in its graph" in job.err
    job = Job(FULMEN, "export", "--model.file=net.pt2", "--output=a.pt2", "--trainer.default_root_dir=none")
    assert job.finish() == 1 and not Path("a.pt2").exists()
