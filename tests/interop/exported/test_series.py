"""The command on a series, against a plain loop in PyTorch."""

import copy
from pathlib import Path

import fulmen_export
import numpy
import pytest
import torch
import xarray
from command import failure, fulmen, logged, saved
from jobs import FULMEN, Job
from torch import nn

PAST, STEPS, SIDE = 2, 26, 8
DATA = ["--data.inputs=[u,wind,v]", "--data.target=[v,u]", f"--data.window.past={PAST}"]


class Fourier(nn.Module):
    def __init__(self, width, modes=3):
        super().__init__()
        self.modes, self.skip = modes, nn.Conv2d(width, width, 1)
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.cfloat) / width)

    def forward(self, x):
        low = torch.fft.rfft2(x)[..., : self.modes, : self.modes]
        mixed = torch.fft.irfft2(torch.einsum("bixy,ioxy->boxy", low, self.weight), x.shape[-2:])
        return nn.functional.gelu(mixed + self.skip(x))


def fno(future):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3 * PAST, 6, 1), Fourier(6), Fourier(6), nn.Conv2d(6, 2 * future, 1))
    fulmen_export.export(model, (torch.ones(2, 3 * PAST, SIDE, SIDE),), "net.pt2")
    return model


def write_ocean():
    """Waves around an island, in three files. Returns u, wind and v as xarray reads them: [time, 3, y, x]."""
    time, y, x = numpy.ogrid[:STEPS, :SIDE, :SIDE]
    sea = numpy.where((y < 2) & (x < 3), numpy.nan, 1)
    fields = {
        "u": sea * (280 + 5 * numpy.sin(0.8 * x - 0.3 * time + y)),
        "wind": numpy.cos(0.2 * time**2 + x * y),
        "v": sea * 0.1 * numpy.cos(0.8 * y + 0.4 * time + x),
    }
    times = {"time": xarray.date_range("2000-01-01", periods=STEPS)}
    data = xarray.Dataset({name: (("time", "y", "x"), values) for name, values in fields.items()}, times)
    packed = {"u": {"dtype": "int16", "_FillValue": -32767, "scale_factor": 0.001, "add_offset": 280.0}}
    Path("ocean").mkdir()
    for first in range(0, STEPS, 10):
        data.isel(time=slice(first, first + 10)).to_netcdf(f"ocean/{first}.nc", encoding=packed)
    read = xarray.concat(map(xarray.load_dataset, sorted(Path("ocean").iterdir())), "time")
    return torch.from_numpy(read.to_dataarray().transpose("time", ...).values)


def forecast(model, windows, future, rollout):
    """Gives v and u for each step after the past."""
    state = windows.clone()
    for run in range(rollout):
        first = run * future
        output = model(state[:, first : first + PAST].flatten(1, 2).nan_to_num(0).float())
        output = output.unflatten(1, (future, 2)).double()
        yield output
        state = state.clone()
        if first + PAST + future <= state.size(1):
            state[:, first + PAST : first + PAST + future, [2, 0]] = output.where(
                ~state[:, :1, [2, 0]].isnan(), 0
            )


@pytest.mark.parametrize(("future", "rollout", "ranks"), [(1, 1, 1), (1, 3, 2), (2, 2, 1)])
def test_an_fno_trains_on_netcdf_files_to_pytorchs_loss_and_forecasts(future, rollout, ranks):
    model, series = fno(future), write_ocean()
    length = PAST + future * rollout
    windows = series.unfold(0, length, 1).movedim(-1, 1)
    val = windows[len(windows) - len(windows) // 2 :]
    train = windows[: len(windows) - len(val) - (length - 1)]
    seen = train.clone()
    seen[:, length - future :, 1] = torch.nan  # No run takes the wind of the last steps.
    values = seen.movedim(2, 0).flatten(1).numpy()
    mean, deviation = (torch.tensor(f(values, 1)).view(3, 1, 1) for f in (numpy.nanmean, numpy.nanstd))

    def errors(batch):
        scaled = (batch - mean) / deviation
        guess, target = torch.cat(list(forecast(model, scaled, future, rollout)), 1), scaled[:, PAST:, [2, 0]]
        return (guess - target.nan_to_num(0)).where(~target.isnan(), torch.nan)

    optimizer, val_losses = torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(3):
        for batch in train.split(4):
            optimizer.zero_grad()
            found = errors(batch)
            found[~found.isnan()].square().mean().backward()
            optimizer.step()
        in_units = errors(val).detach() * deviation[[2, 0]]
        val_losses.append(in_units.square().nanmean().item())

    config = [*DATA, "--data.train=ocean", "--data.val_fraction=0.5", "--data.shuffle=false"]
    config += [
        f"--data.batch_size={4 // ranks}",
        f"--data.window.future={future}",
        f"--data.window.rollout={rollout}",
    ]
    config += ["--model.loss=mse", "--model.standardize", "--model.metrics=[mae]", "--optimizer.name=SGD"]
    fulmen(
        "fit", *config, "--optimizer.lr=0.2", "--trainer.max_epochs=3", f"--trainer.devices={ranks}"
    ).succeed()
    assert logged("val_loss") == pytest.approx(val_losses, rel=1e-5) and val_losses[-1] < val_losses[0]
    assert logged("val_mae")[-1] == pytest.approx(in_units.abs().nanmean().item(), rel=1e-5)
    torch.testing.assert_close(saved()["state_dict"], dict(model.state_dict()), atol=1e-5, rtol=1e-5)

    # Five runs ahead, from the windows for which the wind is known.
    run = ["--config=runs/version_0/config.yaml", "--trainer.devices=1", "--ckpt_path=last"]
    Job(FULMEN, "predict", *run, "--data.predict=ocean", "--data.window.rollout=5").succeed()
    known = (series.unfold(0, PAST + 4 * future, 1).movedim(-1, 1) - mean) / deviation
    expected = torch.cat(list(forecast(model, known, future, 5)), 1) * deviation[[2, 0]] + mean[[2, 0]]
    predicted = torch.from_numpy(numpy.load("predictions.npz")["output"])
    torch.testing.assert_close(predicted, expected.detach().flatten(1, 2), atol=1e-4, rtol=1e-5)


def test_a_series_resumes_to_the_same_bits_on_forked_ranks_with_workers():
    fno(future=1)
    write_ocean()
    config = [
        *DATA,
        "--data.train=ocean",
        "--data.batch_size=3",
        "--data.num_workers=2",
        "--data.window.rollout=2",
    ]
    config += [
        "--model.loss=l1",
        "--model.standardize",
        "--trainer.devices=2",
        "--trainer.strategy=ddp_spawn",
    ]
    fulmen("fit", *config, "--trainer.max_steps=9").succeed()
    whole = copy.deepcopy(saved())
    fulmen("fit", *config, "--trainer.max_steps=3").succeed()
    assert "resuming" in fulmen("fit", *config, "--trainer.max_steps=9", "--ckpt_path=last").succeed().err
    torch.testing.assert_close(saved()["state_dict"], whole["state_dict"], atol=0, rtol=0)


def test_an_mlp_learns_the_next_steps_of_arrays_and_forecasts_past_their_end():
    time = numpy.arange(400) * 0.3
    numpy.savez("swing.npz", angle=numpy.sin(time), speed=numpy.cos(time))
    config = ["--data.inputs=[angle,speed]", "--data.window.rollout=2", "--model.mlp=[]", "--model.loss=mse"]
    config += ["--seed=0", "--trainer.accelerator=cpu", "--optimizer.lr=0.05", "--data.train=swing.npz"]
    Job(FULMEN, "fit", *config, "--trainer.max_epochs=30").succeed()
    Job(FULMEN, "predict", *config, "--data.predict=swing.npz", "--output=next.csv").succeed()
    step, *last = numpy.loadtxt("next.csv", delimiter=",", skiprows=1)[-1]
    assert step == 400
    assert last == pytest.approx([f(0.3 * t) for t in (400, 401) for f in (numpy.sin, numpy.cos)], abs=0.01)


def test_a_mistake_with_a_series_is_named():
    fno(future=1)
    write_ocean()
    fit = ["fit", "--data.train=ocean", "--model.loss=mse", "--trainer.max_steps=1"]
    assert "name its variables" in failure(*fit)
    assert "asks for the shape [22, 6, 8, 8]" in failure(*fit, *DATA, "--data.window.future=3")
    assert "make the window shorter" in failure(*fit, *DATA, "--data.window.rollout=30")
    assert "data.window: rollout is 0" in failure(*fit, *DATA, "--data.window.rollout=0")
    assert "a series has no classes" in failure(*fit, *DATA, "--model.loss=cross_entropy")


def test_later_data_must_be_like_the_training_data_but_needs_no_target():
    hours = numpy.arange(24 * 9)
    sun = 800 * numpy.sin(hours * numpy.pi / 24)[:, None] ** 2 + [0, 1, 2]
    fields = {"sun": (("time", "lat"), sun, {"units": "W"}), "heat": (("time", "lat"), 270 + sun / 40)}
    times = xarray.date_range("2000-01-01", periods=len(hours), freq="h")
    data = xarray.Dataset(fields, {"time": times, "lat": [1, 2, 3]})
    data.to_netcdf("days.nc")
    config = [
        "--data.train=days.nc",
        "--data.inputs=[sun]",
        "--data.target=heat",
        "--model.mlp=[4]",
        "--seed=0",
    ]
    config += [
        "--model.loss=mse",
        "--model.standardize",
        "--trainer.accelerator=cpu",
        "--trainer.max_epochs=1",
    ]
    config += [f"--data.window.{name}=24" for name in ("past", "future", "stride")]
    Job(FULMEN, "fit", *config).succeed()
    (model,) = (schema for schema in saved()["fulmen"]["schemas"].values() if "scales" in schema)
    assert model["scales"]["inputs"][0]["deviation"].item() == pytest.approx(sun.std())

    def predicted(later):
        later.drop_vars("heat").to_netcdf("later.nc")
        job = Job(FULMEN, "predict", *config, "--data.predict=later.nc")
        job.finish()
        return job.err

    assert "the predictions are in" in predicted(data)
    assert numpy.load("predictions.npz")["output"].shape == (9, 24, 3)
    assert '"kW" on [lat]' in predicted(data.assign(sun=data.sun.assign_attrs(units="kW")))
    assert "[lat (falling)]" in predicted(data.isel(lat=[2, 1, 0]))
    assert "7200 s apart" in predicted(data.isel(time=slice(None, None, 2)))
