"""Writes the page of classes and functions from the public headers."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from reference_pages import HEADERS, link, publish

FOLDERS = ["trainer", "data", "arrow", "images", "netcdf", "metrics", "optim", "checkpoint", "exported"]
FOLDERS += ["callbacks", "tuner", "devices", "distributed", "core", "cli"]
# Other pages have these.
LEFT_OUT = re.compile(r"\w*Options|Communicator|Hooks|Rendezvous")
HIDDEN = re.compile(
    r"\b(friend|override|final|using|operator)\b|\bdetail_|fulmen_field|_MODULE|= (delete|default)|~|&& other"
)
INTRO = """# Functions

The public classes and functions, all in the namespace `fulmen`. [Options](options.md) has their settings, and
[hooks](hooks.md) what you can override. `scripts/reference` makes this page from the headers.

Names in `fulmen::detail`, and those that start with `detail_` or `FULMEN_DETAIL_`, may change in any release.
"""


@dataclass
class Declaration:
    comment: str
    head: str
    body: str
    # Whether no blank line parts it from the one before.
    follows: bool


def end_of(text: str) -> tuple[int, int]:
    """Where the head of the declaration that starts `text` ends, and where all of it does."""
    depth, head = 0, 0
    for token in re.finditer(r'//.*|"(?:\\.|[^"\\])*"|\'\\?.\'|[(){};]', text):
        if token[0] == "{" and depth == 0 and not head and not text[: token.start()].rstrip().endswith("="):
            head = token.start()
        depth += (token[0] in "({") - (token[0] in ")}")
        if depth == 0 and (token[0] == ";" or (token[0] == "}" and head)):
            return head or token.start(), token.end()
    return len(text), len(text)


def declarations(text: str, public: bool = True) -> Iterator[Declaration]:
    comment, follows = [], False
    while text.strip():
        line, _, rest = text.partition("\n")
        line = line.strip()
        if line.startswith("///"):
            comment.append(line[4:])
        elif line in ("public:", "protected:", "private:"):
            public = line == "public:"
        elif line.startswith("FULMEN_"):
            rest = text[text.index(")") + 1 :]
        elif not line.strip(";") or line.startswith(("//", "#")):
            follows = follows and line == ";"
        else:
            head, end = end_of(text)
            prose = " ".join(part for part in comment if not part.startswith("    "))
            if public:
                yield Declaration(
                    prose.strip(), re.sub(r"//.*", "", text[:head]), text[head + 1 : end - 1], follows
                )
            comment, follows, rest = [], True, text[end:].partition("\n")[2]
        text = rest


def signature(head: str) -> str:
    head = re.sub(r"^\s*(template|requires)\b.*\n", "", head, flags=re.M)
    text = " ".join(re.sub(r"/\*(\w+)\*/", r"\1", head).split())
    text = re.sub(r"\b(std|at|torch|chrono|filesystem)::|\b(explicit|inline|constexpr|typename) ", "", text)
    text = re.sub(r"\) : .*", ")", text)
    return re.sub(r"const (\S+)& ", r"\1 ", text).replace("( ", "(").replace("|", r"\|")


def name_in(shown: str) -> str:
    return str(re.findall(r"(\w+)(?:\(| =|`$)", shown)[0])


def table(members: list[Declaration]) -> str:
    rows: list[tuple[list[str], str]] = []
    for member in members:
        shown = f"`{signature(member.head)}`"
        if HIDDEN.search(member.head) or "detail::" in shown or "does not compile" in member.comment:
            continue
        # A comment covers the overloads below it. One that starts with "These" or "Each" covers all lines.
        is_overload = bool(rows) and name_in(shown) == name_in(rows[-1][0][-1])
        is_covered = bool(rows) and member.follows and rows[-1][1].startswith(("These", "Each"))
        if member.comment:
            rows.append(([shown], member.comment.replace("|", r"\|")))
        elif is_overload or is_covered:
            rows[-1][0].append(shown)
        elif made := re.fullmatch(r"`(\w+)\(Options options(?: = \{\})?\)`", shown):
            rows.append(([shown], f"Makes one with these [options](options.md#{made[1].lower()}options)."))
        else:
            sys.exit(f"{shown} has no comment; give it one")
    lines = [f"| {'<br>'.join(names)} | {comment} |" for names, comment in rows]
    return "\n".join(["", "| Declaration | Meaning |", "|---|---|", *lines, ""]) if rows else ""


def describe(text: str) -> tuple[str, str]:
    """The table of a namespace's functions, and the sections of its classes."""
    functions, tables, classes = [], "", ""
    for item in declarations(text):
        kind = re.search(
            r"(?:^|\s)(namespace|enum|class|struct) ([\w:]+)[^(>]*(?:<.*>\s*)?$", item.head.strip()
        )
        if not kind:
            functions.append(item)
        elif kind[1] == "namespace" and "detail" not in kind[2]:
            more = describe(item.body)
            tables, classes = tables + more[0], classes + more[1]
        elif kind[1] in ("class", "struct") and item.body and not LEFT_OUT.fullmatch(kind[2]):
            members = table(list(declarations(item.body, public=kind[1] == "struct")))
            base = re.search(r": (?:public )?(\w+(?:Base|Collectives)|Collectives)\b", item.head)
            inherited = f" It has all of [{base[1]}](#{base[1].lower()})." if base else ""
            about = (item.comment + inherited).strip()
            classes += f"\n### {kind[2]}\n" + (f"\n{about}\n" if about else "") + members if members else ""
    return tables + table(functions), classes


def page() -> str:
    text = INTRO
    for folder in FOLDERS:
        for path in sorted((HEADERS / folder).glob("*.h")):
            if described := "".join(describe(path.read_text())):
                text += f"\n## {link(path)}\n{described}"
    return text


if __name__ == "__main__":
    publish("api.md", page())
