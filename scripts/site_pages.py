"""site_pages.py FOLDER: gathers there the pages for MkDocs.

They keep their places in the repository. Each source file or folder that they link to gets a page too.
"""

import re
import shutil
import sys
from pathlib import Path

from check_links import LINK, ROOT, manual_pages

ASSETS = (".css", ".png", ".svg")
LANGUAGES = {".c": "c", ".cpp": "cpp", ".f90": "fortran", ".h": "cpp", ".py": "python", ".yaml": "yaml"}


def source_page(path: Path) -> str:
    title = f"---\nsearch: {{exclude: true}}\n---\n\n# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in LANGUAGES)
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in files)
    return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n"


def gather(path: Path, folder: Path) -> None:
    is_asset = path.suffix in ASSETS
    target = folder / path.relative_to(ROOT)
    if not is_asset and path.suffix != ".md":
        target = target.with_name(f"{target.name}.md")
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_asset:
        shutil.copy(path, target)
        return
    target.touch()

    def follow(link: re.Match[str]) -> str:
        file = link[1].partition("#")[0]
        if file:
            gather((path.parent / file).resolve(), folder)
        return link[0] if not file or file.endswith((".md", *ASSETS)) else f"]({file}.md)"

    # Fences alternate with prose. The words after a fence's language are for the tests.
    text = path.read_text() if path.suffix == ".md" else source_page(path)
    parts = re.split(r"(^(?:````.*?^````|```.*?^```))", text, flags=re.M | re.S)
    target.write_text(
        "".join(
            re.sub(r"^```cpp \w+", "```cpp", part) if i % 2 else LINK.sub(follow, part)
            for i, part in enumerate(parts)
        )
    )


if __name__ == "__main__":
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    for page in [*manual_pages(), ROOT / "docs/site.css"]:
        gather(page, Path(sys.argv[1]))
