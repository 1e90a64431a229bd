"""Writes the file. It is what `torch.export.save` writes for training, with more records under fulmen/."""

import json
import tempfile
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

VERSION = 1


def save(program: ExportedProgram, path: Path) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has the paths of this machine.
    with path.open("wb") as file:
        torch.export.save(program, file)


def write(
    training: ExportedProgram, evaluation: ExportedProgram, always_evaluating: list[str], path: Path
) -> None:
    """The file appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        whole, second = Path(folder, "training.pt2"), Path(folder, "evaluation.pt2")
        save(training, whole)
        save(evaluation, second)
        with zipfile.ZipFile(whole, "a") as archive, zipfile.ZipFile(second) as source:
            top = archive.namelist()[0].partition("/")[0]
            for record in source.namelist():
                name = record.partition("/")[2]
                if name.startswith(("models/", "data/constants/")):  # The weights are there already.
                    archive.writestr(f"{top}/fulmen/evaluation/{name}", source.read(record))
            note = {"version": VERSION, "always_evaluating": always_evaluating}
            archive.writestr(f"{top}/fulmen/export.json", json.dumps(note))
        whole.replace(path)
