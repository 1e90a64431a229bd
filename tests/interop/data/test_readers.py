"""Tables, images, tokens and transforms, against pandas, pyarrow, Pillow, NumPy and torchvision."""

import decimal
import gzip
import random
import struct
import zlib
from pathlib import Path

import numpy
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch
from jobs import BUILD, Job
from PIL import Image, ImageOps
from vision import datasets, transforms, v2

RANDOM = numpy.random.default_rng(0)


def fulmen(*cases):
    torch.save(list(cases), "cases.pt")
    Job(BUILD / "tests/read_data", "cases.pt", "results.pt").succeed()
    return torch.load("results.pt")


def expect_equal(ours, theirs):
    assert not isinstance(ours, str), ours
    numpy.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def write_stream(frame, path):
    table = pyarrow.Table.from_pandas(frame)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=700)


def write_parts(frame, path):
    Path(path).mkdir()
    frame[:1000].to_parquet(f"{path}/a.parquet", compression="zstd")
    frame[1000:].to_csv(f"{path}/b.csv.gz", columns=frame.columns[::-1])


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", na_rep="NA", encoding="utf-8-sig"),
    "t.txt": lambda frame, path: frame.to_csv(path, sep=";", quoting=1, lineterminator="\r\n"),
    "t.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=700),
    "t.feather": lambda frame, path: frame.to_feather(path),
    "t.arrow": write_stream,
    "parts": write_parts,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_has_the_values_of_pandas(name):
    rows = 3000
    frame = pandas.DataFrame(
        {
            "real": RANDOM.normal(size=rows) * 10.0 ** RANDOM.integers(-20, 20, rows),
            "whole": RANDOM.integers(-(2**62), 2**62, rows),
            "small": RANDOM.integers(0, 12, rows).astype("uint8"),
            "flag": RANDOM.random(rows) < 0.5,
            "gaps": numpy.where(RANDOM.random(rows) < 0.2, numpy.nan, RANDOM.random(rows)),
            "text": RANDOM.choice(["b", "a, b", 'say "a"', "two\nlines", "Zürich", "a;b\tc"], rows),
            "kind": pandas.Categorical(RANDOM.choice(["x", "y", "z"], rows), ["z", "unused", "x", "y"]),
        }
    )
    WRITERS[name](frame, name)
    numbers = ["real", "whole", "small", "flag", "gaps"]
    classes = ["text", "small", "kind"]
    ours, *our_classes = fulmen(
        {"kind": "numbers", "path": name, "columns": numbers},
        *({"kind": "classes", "path": name, "columns": [column]} for column in classes),
    )
    expect_equal(ours, frame[numbers].to_numpy("float64").astype("float32"))
    for column, (codes, names) in zip(classes, our_classes, strict=True):
        expected, distinct = pandas.factorize(frame[column].to_numpy(), sort=True)
        expect_equal(codes, expected)
        assert names == list(map(str, distinct))


def test_the_types_of_pyarrow():
    lists = [[1, 2], None, [5, None]]
    cents = [decimal.Decimal("1.25"), None, decimal.Decimal("-0.10")]
    columns = {
        "list": pyarrow.array(lists, pyarrow.list_(pyarrow.int16())),
        "fixed": pyarrow.array([[1, 2], [3, 4], [5, None]], pyarrow.list_(pyarrow.float32(), 2)),
        "large": pyarrow.array(lists, pyarrow.large_list(pyarrow.float64())),
        "tensor": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(numpy.arange(6.0).reshape(3, 2)),
        "decimal": pyarrow.array(cents, pyarrow.decimal128(5, 2)),
        "half": numpy.array([0.5, 1, 2], "float16"),
        "view": pyarrow.array(["1", " 2", None], pyarrow.string_view()),
        "coded": pyarrow.array([7, 8, 7]).dictionary_encode(),
        "nothing": pyarrow.nulls(3),
        "ragged": [[1], [1, 2], [3]],
        "time": pyarrow.array([1, 2, 3], pyarrow.timestamp("ms")),
    }
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, "t.parquet", write_page_checksum=True)
    with pyarrow.ipc.new_file("t.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    for path in ("t.parquet", "t.arrow"):
        Path("cut").write_bytes(Path(path).read_bytes()[:-20])
        *results, ragged, time = fulmen(
            *({"kind": "numbers", "path": path, "columns": [name]} for name in columns)
        )
        for name, ours in zip(columns, results, strict=False):
            assert not isinstance(ours, str), (path, name, ours)
            values = [
                [None, None] if v is None and ours.shape[1] == 2 else v for v in table[name].to_pylist()
            ]
            expect_equal(ours, numpy.array(values, "float32").reshape(3, -1))
        assert 'row 2, column "ragged": the list has 2 numbers' in ragged
        assert '"time" has the type timestamp' in time
        assert 'cannot read "cut"' in fulmen({"kind": "numbers", "path": "cut", "columns": ["half"]})[0]


def noise(mode, height=37, width=53):
    smooth = Image.fromarray(RANDOM.integers(0, 256, (9, 9, 4), "uint8")).resize((width, height))
    return Image.frombytes(mode, smooth.size, smooth.tobytes()) if mode == "CMYK" else smooth.convert(mode)


def write_png(path, width, height, depth, colour, interlaced, data):
    """Pillow writes neither 16-bit colour nor interlaced files."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced))
    Path(path).write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")
    )


def test_images_have_the_values_of_pillow():
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        noise(mode).save(f"{mode}.png")
    noise("RGB").quantize(7).save("few.png", bits=4, transparency=2)
    for mode in ("L", "RGB", "CMYK"):
        noise(mode).save(f"{mode}.jpg")
        noise(mode).save(f"{mode}-progressive.jpg", progressive=True, quality=95, subsampling=0)
    noise("RGB").save("422.jpg", subsampling=1)
    noise("RGB").save("kept.jpg", keep_rgb=True)
    write_png("deep.png", 4, 3, 16, 6, 0, b"".join(b"\0" + RANDOM.bytes(32) for _ in range(3)))
    write_png("interlaced.png", 2, 2, 8, 0, 1, b"\0\x10\0\x20\0\x30\x40")
    files = sorted(map(str, Path().glob("*.*g")))
    assert len(files) == 17
    for kind, mode in (("rgb", "RGB"), ("gray", "L")):
        for file, ours in zip(files, fulmen(*({"kind": kind, "path": file} for file in files)), strict=True):
            expect_equal(ours, numpy.atleast_3d(Image.open(file).convert(mode)).transpose(2, 0, 1))


def test_deep_gray_is_scaled_and_damage_is_named():
    deep = RANDOM.integers(0, 2**16, (5, 6), "uint16")
    Image.fromarray(deep).save("deep.png")
    noise("RGB", 200, 200).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-500])
    write_png("huge.png", 60_000, 60_000, 8, 0, 0, b"")
    ours, cut, huge = fulmen(
        *({"kind": "gray", "path": file} for file in ("deep.png", "cut.jpg", "huge.png"))
    )
    expect_equal(ours[0], (deep >> 8).astype("uint8"))
    assert 'cannot read "cut.jpg": it is damaged' in cut
    assert "60000 by 60000 pixels are past the limit" in huge


def test_a_photo_stands_as_a_viewer_shows_it():
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        for ending in ("jpg", "png"):
            noise("RGB").save(f"{orientation}.{ending}", exif=exif)
    files = sorted(map(str, Path().glob("*.*g")))
    for file, ours in zip(files, fulmen(*({"kind": "rgb", "path": file} for file in files)), strict=True):
        expect_equal(ours, numpy.array(ImageOps.exif_transpose(Image.open(file))).transpose(2, 0, 1))


def test_a_file_that_unpacks_past_the_limit_is_refused():
    Path("row.csv.gz").write_bytes(gzip.compress(b"1" * 2**25))
    long_texts = pyarrow.DictionaryArray.from_arrays(numpy.zeros(10_000, "int32"), ["x" * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"a": long_texts}), "texts.parquet", store_schema=False)
    cases = ({"kind": "numbers", "path": path, "columns": ["a"]} for path in ("row.csv.gz", "texts.parquet"))
    row, texts = fulmen(*cases)
    assert "a row past the limit of 16 MiB" in row and "256 MiB or 64 times the size" in texts


def test_a_folder_has_the_order_of_torchvision():
    for folder in ("b", "B", "10", "9", "é", "b/x", "b/x-y", "b/x/y"):
        Path("root", folder).mkdir(parents=True, exist_ok=True)
        for name in ("z.JPG", "A.png", "10.jpeg", "9.jpg", "notes.txt"):
            Path("root", folder, name).touch()
    Path("root/linked").symlink_to("9")
    theirs = datasets.ImageFolder("root")
    assert fulmen({"kind": "folder", "path": "root"}) == [
        [theirs.classes, [file for file, _ in theirs.samples], theirs.targets]
    ]


@pytest.mark.parametrize(("dtype", "number"), [("uint16", 27), ("uint32", 28)])
def test_tokens_have_the_values_of_numpy(dtype, number):
    tokens = RANDOM.integers(0, numpy.iinfo(dtype).max, 1000, dtype)
    tokens.tofile("t.bin")
    numpy.save("t.npy", tokens)
    numpy.save("wide.npy", tokens.astype(">i8"))
    windows = numpy.lib.stride_tricks.sliding_window_view(tokens.astype("int64"), 17)[::16]
    for data, target in fulmen(
        *({"kind": "tokens", "path": path, "dtype": number} for path in ("t.bin", "t.npy", "wide.npy"))
    ):
        expect_equal(data, windows[:, :-1])
        expect_equal(target, windows[:, 1:])


MODES = [transforms.InterpolationMode(name) for name in ("bilinear", "bicubic", "nearest", "nearest-exact")]
TRANSFORMS = {
    "resize": lambda size, mode: v2.Resize(size, mode),
    "resize_shorter": lambda size, mode: v2.Resize(size[0], mode),
    "center_crop": lambda size, _: v2.CenterCrop(size),
    "random_crop": lambda size, _: v2.RandomCrop(size, padding=40),
    "random_resized_crop": lambda size, mode: v2.RandomResizedCrop(size, interpolation=mode),
    "flips": lambda *_: v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(0.3)]),
    "normalize": lambda *_: v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.2])]),
}


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_transform_gives_what_torchvision_does(kind):
    dice = random.Random(0)
    cases, expected = [], []
    for seed in range(200):
        image = torch.randint(
            256, (dice.randint(1, 90), dice.randint(1, 90), dice.choice([1, 3])), dtype=torch.uint8
        )
        image = image.permute(2, 0, 1)
        image = dice.choice([image, image.contiguous(), image / 255, torch.stack([image, image.flip(-1)])])
        size, mode = (dice.randint(1, 70), dice.randint(1, 70)), dice.randrange(len(MODES))
        torch.manual_seed(seed)
        expected.append(TRANSFORMS[kind](size, MODES[mode])(image))
        cases.append(
            {
                "kind": kind,
                "image": image,
                "seed": seed,
                "height": size[0],
                "width": size[1],
                "interpolation": mode,
            }
        )
    for ours, theirs in zip(fulmen(*cases), expected, strict=True):
        expect_equal(ours, theirs.numpy())
