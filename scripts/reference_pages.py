"""What the scripts that write the pages in docs/reference have in common."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEADERS = ROOT / "include/fulmen"
FIELD = re.compile(r"((?: *///.*\n)*) *([\w:<>,() *&]+?) (\w+(?:, \w+)*)(?: =\s([^;]+))?;")


@dataclass
class Field:
    names: list[str]
    kind: str
    default: str
    meaning: str


def prose(comment: str) -> str:
    return " ".join(comment.replace("///", " ").split()).replace("|", r"\|")


def code(text: str) -> str:
    return "`" + re.sub(r"\b(std|at|torch|chrono|filesystem)::", "", " ".join(text.split())) + "`"


def link(header: Path) -> str:
    return f"[{header.relative_to(HEADERS)}](../../{header.relative_to(ROOT)})"


def table(titles: list[str], rows: list[list[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join("| " + " | ".join(cells) + " |\n" for cells in lines)


def fields(struct: str, body: str) -> list[Field]:
    """A comment that starts with "These" speaks of the fields below it too."""
    found: list[Field] = []
    for comment, kind, names, default in FIELD.findall(body.partition("FULMEN_FIELDS")[0]):
        if comment:
            found.append(Field(names.split(", "), kind, default, prose(comment)))
        elif (
            found
            and (found[-1].kind, found[-1].default) == (kind, default)
            and found[-1].meaning.startswith("These ")
        ):
            found[-1].names.append(names)
        else:
            sys.exit(f'{struct}::{names} has no comment; give it one, or start the one above with "These"')
    return found


def enums(text: str) -> dict[str, list[tuple[str, str]]]:
    """The values of each enum, with their comments."""
    return {
        name: [
            (value, prose(comment))
            for comment, value in re.findall(r"((?: *///.*\n)*)\s*(\w+)(?: = \d+)?,?", body)
        ]
        for name, body in re.findall(r"^enum class (\w+) : [\w:]+ \{\n?(.*?)\};", text, re.M | re.S)
    }


def publish(name: str, text: str) -> None:
    """Writes the page. With --check, it fails if that is due."""
    page = ROOT / "docs/reference" / name
    if "--check" not in sys.argv:
        page.write_text(text)
    elif page.read_text() != text:
        sys.exit(f"{page.relative_to(ROOT)} is out of date; run scripts/reference")
