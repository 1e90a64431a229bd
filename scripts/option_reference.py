"""Writes the page of options and enums from the comments in the public headers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from reference_pages import HEADERS, ROOT, code, enums, fields, link, publish, table

STRUCT = re.compile(r"^struct ((?!Lambda)\w*Options|Communicator|Rendezvous) \{\n(.*?)^\};", re.M | re.S)
INTRO = """# Options

Every field of every options struct, and [the values of each enum](#enums). Write the fields in this order,
and leave out those that keep their defaults. `scripts/reference` makes this page from the headers.
"""
LAMBDA = """
## LambdaCallbackOptions

It has a function for each [hook](hooks.md#hooks), in alphabetical order.
"""


def struct_sections(path: Path) -> Iterator[str]:
    scope = "cli::" if path.parent.name == "cli" else ""
    for struct, body in STRUCT.findall(path.read_text()):
        rows = [
            [
                ", ".join(map(code, field.names)),
                code(field.kind),
                "" if field.default in ("", "{}", "std::nullopt") else code(field.default),
                field.meaning,
            ]
            for field in fields(struct, body)
        ]
        yield f"\n## {scope}{struct}\n\nIn {link(path)}.\n\n"
        yield table(["Field", "Type", "Default", "Meaning"], rows)


def enum_sections(path: Path) -> Iterator[str]:
    public = re.sub(
        r"^namespace (fulmen::)?detail \{.*?^\}  // namespace", "", path.read_text(), flags=re.M | re.S
    )
    for name, values in enums(public).items():
        if missing := [value for value, meaning in values if not meaning]:
            sys.exit(f"{name}::{missing[0]} has no comment; give it one")
        rows = [[code(value), meaning] for value, meaning in values]
        yield f"\n### {name}\n\nIn {link(path)}.\n\n{table(['Value', 'Meaning'], rows)}"


def page() -> str:
    headers = sorted(HEADERS.glob("*/*.h"), key=lambda path: (path.name != "options.h", path))
    structs = "".join(section for path in headers for section in struct_sections(path))
    values = "".join(sorted(section for path in headers for section in enum_sections(path)))
    return f"{INTRO}{structs}{LAMBDA}\n## Enums\n{values}"


def undescribed_hooks() -> list[str]:
    reference = (ROOT / "docs/reference/hooks.md").read_text()
    hooks = re.findall(r"virtual void (\w+)", (HEADERS / "trainer/hooks.h").read_text())
    return [hook for hook in hooks if f"`{hook}`" not in reference]


if __name__ == "__main__":
    publish("options.md", page())
    if undescribed_hooks():
        sys.exit(f"docs/reference/hooks.md does not describe {', '.join(undescribed_hooks())}")
