"""Adds to a folder of torch.save archives the same contents in the format from before PyTorch 1.6."""

import pickle
import pickletools
import re
import struct
import sys
import zipfile
from pathlib import Path

MAGIC = 0x1950A86A20F9469CFC6C


def element_counts(data: bytes) -> dict[str, int]:
    """Each storage's id ends with its key, its device and its number of elements."""
    memo: dict[object, object] = {}
    seen: list[object] = []
    counts = {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT"):
            memo[argument] = seen[-1]
        elif opcode.name == "BINPERSID":
            counts[str(seen[-4])] = int(str(seen[-2]))
        else:
            seen.append(memo[argument] if opcode.name.endswith("GET") else argument)
    return counts


def convert(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        records = {re.sub("^[^/]*/", "", name): archive.read(name) for name in archive.namelist()}
    counts = element_counts(records["data.pkl"])
    start = pickle.dumps(MAGIC, 2) + pickle.dumps(1001, 2) + pickle.dumps({}, 2)
    storages = b"".join(struct.pack("<q", count) + records[f"data/{key}"] for key, count in counts.items())
    return start + records["data.pkl"] + pickle.dumps(list(counts), 2) + storages


if __name__ == "__main__":
    for seed in list(Path(sys.argv[1]).iterdir()):
        seed.with_name(f"legacy-{seed.name}").write_bytes(convert(seed))
