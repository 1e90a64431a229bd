"""Fails if an include points upwards or sideways between rooms. docs/architecture.md has the levels."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
MIDDLE = {"checkpoint", "data", "devices", "distributed", "metrics", "optim"}
TOP = {"callbacks", "cli", "loggers", "mlflow"}
HIDDEN = re.compile(r"<(CLI/|caffe2/|curl/|nlohmann/|yaml-cpp/|torch/csrc/distributed/)")


def allowed(room: str, target: str, public: bool) -> bool:
    if target == room:
        return True
    if room in TOP:
        return public or target == "core"
    if room in MIDDLE:
        return target == "core"
    return room != "core" and target not in TOP | {"tuner"}


def faults(file: Path, base: Path) -> list[str]:
    room = file.relative_to(base).parts[0]
    found = []
    for line in re.findall(r"^#include (.*)", file.read_text(), re.M):
        if base.name == "fulmen" and (HIDDEN.match(line) or line.startswith('"')):
            found.append(f"{file}: a public header includes {line}")
        match = re.match(r'(<fulmen/|")(\w+)/', line)
        if match and not allowed(room, match[2], public=match[1] != '"'):
            found.append(f"{file}: {room} may not include {line}")
    return found


if __name__ == "__main__":
    bases = [ROOT / "src", ROOT / "include/fulmen"]
    files = [(file, base) for base in bases for file in base.glob("*/*") if file.suffix in (".h", ".cpp")]
    sys.exit("\n".join(fault for file, base in files for fault in faults(file, base)) or 0)
