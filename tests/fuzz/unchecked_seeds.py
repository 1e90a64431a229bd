"""Copies a folder's models and arrays into the seed folders, with checksums of 0, which are not checked."""

import io
import sys
import zipfile
from pathlib import Path


def without_checksums(path: Path) -> bytes:
    result = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(result, "w") as copy:
        for record in source.infolist():
            copy.writestr(record.filename, source.read(record), record.compress_type)
            copy.getinfo(record.filename).CRC = 0
    return result.getvalue()


if __name__ == "__main__":
    for model in Path(sys.argv[1]).glob("*.pt2"):
        Path("exported", model.name).write_bytes(without_checksums(model))
    for arrays in Path(sys.argv[1]).glob("*.npz"):
        Path("npz", arrays.name).write_bytes(without_checksums(arrays))
        with zipfile.ZipFile(arrays) as archive:
            archive.extractall("npy")
