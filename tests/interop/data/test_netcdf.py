"""NetCDF files, against xarray: those that it writes, and the Met Office's samples for Iris."""

import gzip
import socket
from pathlib import Path

import iris_sample_data
import netCDF4
import numpy
import pytest
import torch
import xarray
from jobs import BUILD, Job

RANDOM = numpy.random.default_rng(0)
FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
SAMPLES = Path(iris_sample_data.path)


def case(files, variables, time_dimension=""):
    listed = files if isinstance(files, list) else [files]
    return {"files": list(map(str, listed)), "variables": variables, "time_dimension": time_dimension}


def fulmen(*cases):
    torch.save(list(cases), "cases.pt")
    Job(BUILD / "tests/read_series", "cases.pt", "results.pt").succeed()
    return torch.load("results.pt")


def expect_values(result, *variables):
    """Each of xarray's variables has time first, and its channels next."""
    assert not isinstance(result, str), result
    steps, _, *grid = result["at_once"].shape
    expected = numpy.concatenate([v.values.astype(float).reshape(steps, -1, *grid) for v in variables], 1)
    for way in ("at_once", "by_steps"):
        numpy.testing.assert_array_equal(result[way].numpy(), expected, strict=True)


def field(times, start=0):
    values = 280 + 20 * RANDOM.random((len(times), 3, 5))
    values[:, 0, start % 5] = numpy.nan
    coordinates = {"time": times, "lat": [10.0, 20.0, 30.0]}
    return xarray.Dataset({"t": (("time", "lat", "lon"), values, {"units": "K"})}, coordinates)


def days(first, count, **options):
    return xarray.date_range(first, periods=count, **options)


ENCODINGS = [
    {"dtype": "float64"},
    {"dtype": "float32", "_FillValue": 1e20},
    {"dtype": "float32", "_FillValue": None, "missing_value": -999},
    {"dtype": "int16", "_FillValue": -32767, "scale_factor": 0.001, "add_offset": 290.0},
    {
        "dtype": "int16",
        "_FillValue": -1,
        "scale_factor": numpy.float32(0.01),
        "add_offset": numpy.float32(270),
    },
    {"dtype": "int16", "_FillValue": 0, "scale_factor": numpy.float32(0.1)},
    {"dtype": "int32", "_FillValue": -9, "scale_factor": numpy.float32(1e-3), "add_offset": numpy.float32(1)},
    {"dtype": "int8", "_FillValue": -1, "_Unsigned": "true", "scale_factor": 0.1, "add_offset": 278.0},
    {"dtype": "int16", "_FillValue": 7},
]


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_and_packing_gives_xarrays_values(form):
    compressed = [{"dtype": "uint16", "_FillValue": 65535, "scale_factor": 0.01, "zlib": True}]
    encodings = ENCODINGS + (compressed if form == "NETCDF4" else [])
    for i, encoding in enumerate(encodings):
        unlimited = ["time"] if i % 2 else []
        data = field(days("2000-01-01", 7), i)
        data.to_netcdf(
            f"{i}.nc", format=form, engine="netcdf4", encoding={"t": encoding}, unlimited_dims=unlimited
        )
    for i, result in enumerate(fulmen(*(case(f"{i}.nc", ["t"]) for i in range(len(encodings))))):
        with xarray.open_dataset(f"{i}.nc") as theirs:
            assert theirs.t.isnull().sum() == 7
            expect_values(result, theirs.t)


def test_levels_are_channels_a_constant_is_repeated_and_time_may_lie_anywhere():
    data = field(days("2000-01-01", 4))
    data["wind"] = ("level", "lat", "lon", "time"), RANDOM.random((2, 3, 5, 4))
    data["height"] = ("lat", "lon"), RANDOM.integers(0, 9, (3, 5))
    data.to_netcdf("a.nc", group="model/output")
    (result,) = fulmen(case("a.nc", [f"model/output/{name}" for name in ("wind", "height", "t")]))
    wind, height = data.wind.transpose("time", ...), data.height.broadcast_like(data.t)
    expect_values(result, wind, height, data.t)
    assert [name.rpartition("/")[2] for name in result["channels"]] == ["wind", "wind", "height", "t"]


@pytest.mark.parametrize(
    "calendar", ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]
)
def test_files_follow_their_times_whatever_their_names_and_units(calendar):
    whole = field(days("1899-11-01", 40, freq="5D", calendar=calendar, use_cftime=True))
    units = [
        "days since 1899-11-01",
        "hours since 0001-01-01 00:00:0.0",
        "seconds since 1970-01-01T06:00:00+06:00",
    ]
    Path("all").mkdir()
    for i in range(20):
        encoding = {"time": {"units": units[i % 3], "dtype": "float64"}}
        whole.isel(time=slice(2 * i, 2 * i + 2)).to_netcdf(f"all/part {i}.nc", encoding=encoding)
    (result,) = fulmen(case("all", ["t"]))
    expect_values(result, whole.t)
    assert result["breaks"] == []
    Path("all/part 11.nc").unlink()
    assert fulmen(case("all", ["t"]))[0]["breaks"] == [22]


def test_only_steps_that_are_known_to_follow_each_other_are_joined():
    field(days("2001-01-01", 30, freq="MS")).drop_isel(time=9).to_netcdf("months.nc")
    for name, first in {"a0": 0, "b0": 0, "a1": 3}.items():
        field(numpy.arange(first, first + 3.0)).to_netcdf(f"{name}.nc")
    field(range(3)).drop_vars("time").to_netcdf("bare.nc")
    cases = [["months.nc"], ["a1.nc", "a0.nc"], ["a0.nc", "b0.nc", "a1.nc"], ["bare.nc", "bare.nc"]]
    assert [result["breaks"] for result in fulmen(*(case(files, ["t"]) for files in cases))] == [
        [9],
        [],
        [3, 6],
        [3],
    ]


def test_the_steps_that_a_restart_repeats_count_once():
    whole = field(days("2000-01-01", 20))
    for i, (first, end) in enumerate([(0, 9), (6, 14), (7, 10), (13, 20), (0, 9)]):
        whole.isel(time=slice(first, end)).to_netcdf(f"{i}.nc")
    (result,) = fulmen(case([f"{i}.nc" for i in range(5)], ["t"]))
    expect_values(result, whole.t)
    assert result["breaks"] == []


def test_vertical_levels_are_channels_even_if_every_variable_has_them():
    data = field(days("2000-01-01", 4)).rename(lat="level")
    data.to_netcdf("plain.nc")
    data.assign_coords(level=data.level.assign_attrs(units="hPa")).to_netcdf("pressure.nc")
    shapes = [
        result["at_once"].shape for result in fulmen(case("plain.nc", ["t"]), case("pressure.nc", ["t"]))
    ]
    assert shapes == [(4, 1, 3, 5), (4, 3, 5)]


@pytest.mark.parametrize(
    ("name", "variable", "time"),
    [
        ("A1B_north_america.nc", "air_temperature", "time"),
        ("ostia_monthly.nc", "surface_temperature", "time"),
        ("SOI_Darwin.nc", "SOI_Darwin", "time"),
        ("NEMO", "tos", "time_counter"),
    ],
)
def test_public_files_give_xarrays_values(name, variable, time):
    files = sorted((SAMPLES / name).glob("*.nc")) or [SAMPLES / name]
    theirs = xarray.concat([xarray.load_dataset(file, decode_times=False)[variable] for file in files], time)
    expect_values(fulmen(case(SAMPLES / name, [variable]))[0], theirs)


def test_a_value_that_was_never_written_is_missing():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("step", None)
        file.createVariable("x", "f4", ["step"])[[0, 2]] = [1, 3]
    numpy.testing.assert_array_equal(fulmen(case("a.nc", ["x"]))[0]["at_once"], [[1], [numpy.nan], [3]])


def test_a_file_that_is_cut_off_anywhere_is_refused():
    cases = []
    for form in FORMATS:
        for unlimited in ([], ["time"]):
            field(days("2000-01-01", 9)).to_netcdf(
                "whole.nc", format=form, engine="netcdf4", unlimited_dims=unlimited
            )
            whole = Path("whole.nc").read_bytes()
            for size in (0, 3, 60, len(whole) // 2, len(whole) - 4):
                Path(f"{len(cases)}.nc").write_bytes(whole[:size])
                cases.append(case(f"{len(cases)}.nc", ["t"]))
    for asked, result in zip(cases, fulmen(*cases), strict=True):
        assert isinstance(result, str) and f'cannot read "{asked["files"][0]}"' in result


def test_a_mistake_is_named():
    first, later = field(days("2000-01-01", 3)), field(days("2000-01-04", 3))
    first.assign(name=("time", ["a", "b", "c"]), u=first.t.rename(lon="edge")).to_netcdf("a.nc")
    later.isel(lat=slice(None, None, -1)).to_netcdf("flipped.nc")
    later.isel(lon=slice(4)).to_netcdf("narrow.nc")
    later.assign(t=later.t.assign_attrs(units="degC")).to_netcdf("celsius.nc")
    later.isel(time=[0, 2, 1]).to_netcdf("unsorted.nc")
    later.assign_coords(time=[4, 5, 6]).to_netcdf("counted.nc")
    later.drop_vars("time").rename(time="frame").to_netcdf("frames.nc")
    Path("packed.nc").write_bytes(gzip.compress(Path("a.nc").read_bytes()))
    Path("page.nc").write_text("<html>Please log in</html>" * 99)
    faults = {
        'no variable "T"; it has': case("a.nc", ["T"]),
        "holds no numbers": case("a.nc", ["name"]),
        "put all on one grid": case("a.nc", ["t", "u"]),
        '"lat" has other values': case(["a.nc", "flipped.nc"], ["t"]),
        "[lat(3), lon(4)]": case(["a.nc", "narrow.nc"], ["t"]),
        '"degC"': case(["a.nc", "celsius.nc"], ["t"]),
        "must rise": case("unsorted.nc", ["t"]),
        "cannot be compared": case(["a.nc", "counted.nc"], ["t"]),
        "nothing says which is time": case("frames.nc", ["t"]),
        'none is "step"': case("frames.nc", ["t"], "step"),
        "unpack it": case("packed.nc", ["t"]),
        'starts with "<html>': case("page.nc", ["t"]),
        "No such file": case("none.nc", ["t"]),
    }
    *results, named = fulmen(*faults.values(), case("frames.nc", ["t"], "frame"))
    for part, result in zip(faults, results, strict=True):
        assert part in result
    expect_values(named, later.t)


def test_no_name_makes_it_open_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.nc"
        results = fulmen(
            *(case(name, ["t"]) for name in (url, f"{url}#mode=bytes", f"[log]{url}", f" {url}"))
        )
        assert all(isinstance(result, str) for result in results)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    data = field(days("2000-01-01", 3))
    data.to_netcdf("a.nc")
    expect_values(fulmen(case(Path("a.nc").rename("[a] b.nc#mode=zarr,file"), ["t"]))[0], data.t)
