"""extract.py PAGE...: writes the pages' C++ blocks to tutorial.cpp and snippets.cpp, in the current folder.

The tutorial's blocks, joined, are one program. On other pages, a block holds statements, unless its
fence says "cpp members" or "cpp global". It may use the names in surroundings.h.
"""

import re
import sys
from pathlib import Path

FORMS = {
    "": "struct Block : Surroundings {{ auto run() -> {result} {{\n{code}}} }};",
    "members": "struct Block : Surroundings {{\n{code}}};",
    "global": "\n{code}",
}


def blocks(page: Path) -> list[tuple[str, str]]:
    text = page.read_text()
    return [
        (found[1], f'#line {len(text[: found.start(2)].splitlines()) + 1} "{page}"\n{found[2]}')
        for found in re.finditer(r"^```cpp ?(\w*)\n(.*?)^```", text, re.M | re.S)
    ]


def write(name: str, text: str) -> None:
    if not Path(name).exists() or Path(name).read_text() != text:
        Path(name).write_text(text)


if __name__ == "__main__":
    snippets = ['#include "surroundings.h"']
    for path in map(Path, sys.argv[1:]):
        if path.name == "tutorial.md":
            write("tutorial.cpp", "".join(code for _, code in blocks(path)))
            continue
        for form, code in blocks(path):
            result = "fulmen::Optimizers" if "return {" in code else "auto"
            body = FORMS[form].format(code=re.sub(r"#include.*", "", code), result=result)
            snippets.append(f"namespace block{len(snippets)} {{ {body} }}")
    write("snippets.cpp", "\n".join(snippets) + "\n")
