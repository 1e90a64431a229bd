"""Writes docs/options.md from the comments in the public headers. With --check, it fails if that is due."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEADERS = ROOT / "include/fulmen"
PAGE = ROOT / "docs/options.md"
STRUCT = re.compile(r"^struct ((?!Lambda)\w*Options|Communicator|Rendezvous) \{\n(.*?)^\};", re.M | re.S)
FIELD = re.compile(r"((?: *///.*\n)*) *([^/;]+?) (\w+) =\s([^;]+);")
INTRO = """# Options

Every field of every options struct. Write them in this order, and leave out those that keep their defaults.
`LambdaCallbackOptions` has a function for each [hook](reference.md#hooks), in alphabetical order.
`scripts/option_reference.py` makes this page from the headers.
"""


def code(text: str) -> str:
    return "`" + re.sub(r"\b(std|at|torch|chrono|filesystem)::", "", " ".join(text.split())) + "`"


def table(struct: str, body: str) -> str:
    rows: list[tuple[list[str], str, str, str]] = []
    for comment, kind, name, default in FIELD.findall(body):
        meaning = " ".join(comment.replace("///", " ").split()).replace("|", r"\|")
        shown = "" if default in ("{}", "std::nullopt") else code(default)
        if meaning:
            rows.append(([name], code(kind), shown, meaning))
        elif rows and rows[-1][1:3] == (code(kind), shown) and rows[-1][3].startswith("These "):
            rows[-1][0].append(name)
        else:
            sys.exit(f'{struct}::{name} has no comment; give it one, or start the one above with "These"')
    lines = [f"| {', '.join(map(code, names))} | " + " | ".join(rest) + " |" for names, *rest in rows]
    return "\n".join(["| Field | Type | Default | Meaning |", "|---|---|---|---|", *lines])


def sections(path: Path) -> Iterator[str]:
    scope = "cli::" if path.parent.name == "cli" else ""
    link = f"[{path.relative_to(HEADERS)}](../{path.relative_to(ROOT)})"
    for struct, body in STRUCT.findall(path.read_text()):
        yield f"\n## {scope}{struct}\n\nIn {link}.\n\n{table(struct, body)}\n"


def page() -> str:
    headers = sorted(HEADERS.glob("*/*.h"), key=lambda path: (path.name != "options.h", path))
    return INTRO + "".join(section for path in headers for section in sections(path))


def undescribed_hooks() -> list[str]:
    reference = (ROOT / "docs/reference.md").read_text()
    hooks = re.findall(r"virtual void (\w+)", (HEADERS / "trainer/hooks.h").read_text())
    return [hook for hook in hooks if f"`{hook}`" not in reference]


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit("docs/options.md is out of date; run scripts/option_reference.py")
    elif undescribed_hooks():
        sys.exit(f"docs/reference.md does not describe {', '.join(undescribed_hooks())}")
