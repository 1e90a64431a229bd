"""Writes the files beside it, which tests/unit/reading_test.cpp reads. Run it with scripts/peers python."""

import collections
import datetime
import pathlib
import types

import numpy as np
import torch
from safetensors.torch import save_file

HERE = pathlib.Path(__file__).parent
GRID = np.arange(24).reshape(2, 3, 4)
NUMBERS = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def plain_data() -> dict[str, object]:
    waves = [
        torch.tensor([1 + 2j, 3 - 4j]).to(kind).conj() for kind in (torch.cfloat, torch.cfloat, torch.chalf)
    ]
    return {
        "views": {"conj": waves[0], "neg": waves[1].imag, "half": waves[2]},
        "scalars": [np.dtype(code).type(3) for code in NUMBERS],
        "grids": [GRID.astype(code) for code in [*NUMBERS, ">i2", ">f8", ">c8"]] + [np.asfortranarray(GRID)],
        "turned": GRID.transpose(1, 2, 0),
        "empty": np.zeros((0, 2)),
        "others": [
            np.True_,
            np.str_("é損"),
            np.bytes_(b"a\xff"),
            np.array(["a", "bcd"]),
            np.array([1, None]),
            np.complex128(1 + 2j),
            1 + 2j,
            collections.Counter({30: 1}),
            collections.defaultdict(list),
            collections.deque(),
            types.SimpleNamespace(a=1),
            b"",
            bytearray(b"a\xff"),
            pathlib.PurePosixPath("/data/x"),
        ],
    }


def partly_unknown() -> dict[str, object]:
    return {
        "day": datetime.date(2020, 1, 1),
        "seeds": [1, 2**64, np.uint64(2**63)],
        "when": np.datetime64("2020-01-01"),
        "state_dict": {
            "weight": torch.ones(2),
            "sparse": torch.eye(2).to_sparse(),
            "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "meta": torch.ones(2, device="meta"),
            "masked": np.ma.array([1.0]),
            "layer": torch.nn.PReLU(),
        },
    }


def narrow_types() -> dict[str, torch.Tensor]:
    codes = torch.tensor([[127, 128]], dtype=torch.uint8)
    return {
        "scale": codes.clone().view(torch.float8_e8m0fnu),
        "packed": codes.clone().view(torch.float4_e2m1fn_x2),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    for protocol in (2, 5):
        torch.save(plain_data(), HERE / f"protocol-{protocol}.pt", pickle_protocol=protocol)
    torch.save(partly_unknown(), HERE / "unknown.pt")
    torch.save(narrow_types(), HERE / "narrow.pt")
    save_file(narrow_types(), HERE / "narrow.safetensors")
