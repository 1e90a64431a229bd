"""Writes the page of config keys. The command gives the keys and defaults, and the headers their meanings."""

import re
import subprocess
from collections.abc import Iterator
from itertools import groupby
from string import Template

from reference_pages import HEADERS, ROOT, Field, code, enums, fields, publish, table

SOURCE = "\n".join(
    path.read_text() for top in (HEADERS, ROOT / "src/frontends") for path in sorted(top.rglob("*.h"))
)
ENUMS = enums(SOURCE)
# The struct that has each section's comments.
STRUCTS = {
    "trainer": "TrainerOptions",
    "model": "ModelOptions",
    "data": "DataOptions",
    "data.images": "ImageSection",
    "data.table": "TableOptions",
    "data.tokens": "TokenSection",
    "data.window": "WindowSection",
}
SPELLINGS = {
    "`Devices::all()`": "`all`",
    "`std::chrono::minutes(10)`": "`10m`",
    "Required: usually `ctx.estimated_stepping_batches()`": "By default, those of the whole fit",
    ", prints it, and returns it in `FitResult::profile`": ", and prints it",
    "Set this or `steps`": "Set this or `warmup_steps`",
}


def command(*flags: str) -> str:
    done = subprocess.run([ROOT / "build/tools/fulmen", *flags], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def defaults(section: str, *flags: str) -> dict[str, str]:
    """The keys that lie directly in a section of the printed config."""
    path: list[str] = []
    found = {}
    for indent, key, value in re.findall(r"^( *)(\w+):(.*)$", command("--print_config", *flags), re.M):
        path[len(indent) // 2 :] = [key]
        if ".".join(path[:-1]) == section and value and key != "name":
            found[key] = "" if value.strip() in ("null", '""', "[]", "{}") else code(value)
    return found


def choices(flag: str) -> list[str]:
    """The command lists them as it refuses another."""
    return re.findall(
        r"\w+", re.findall(r"the choices are: (.*)", command("--print_config", f"--{flag}=0000"))[0]
    )


def fields_of(struct: str) -> dict[str, Field]:
    body = re.findall(rf"^struct {struct} \{{\n(.*?)^\}};", SOURCE, re.M | re.S)[0]
    return {name: field for field in fields(struct, body) for name in field.names}


def meaning_of(field: Field) -> str:
    values = [code(value) for word in re.findall(r"\w+", field.kind) for value, _ in ENUMS.get(word, [])]
    meaning = field.meaning
    for in_cpp, in_config in SPELLINGS.items():
        meaning = meaning.replace(in_cpp, in_config)
    return meaning if all(value in meaning for value in values) else f"{meaning} Values: {', '.join(values)}."


def key_table(keys: dict[str, str], known: dict[str, Field]) -> str:
    rows = [
        [", ".join(map(code, names)), keys[names[0]], meaning_of(field)]
        for field, group in groupby(keys, key=known.__getitem__)
        for names in [list(group)]
    ]
    return table(["Key", "Default", "Meaning"], rows)


def component(name: str, keys: dict[str, str]) -> str:
    return f"\n### {name}\n\n" + (
        key_table(keys, fields_of(f"{name}Options")) if keys else "It has no keys.\n"
    )


def sections() -> Iterator[str]:
    for section, struct in STRUCTS.items():
        yield f"\n{'###' if '.' in section else '##'} {section}\n\n"
        yield key_table(defaults(section), fields_of(struct))


def optimizers() -> Iterator[str]:
    rows = []
    for name in choices("optimizer.name"):
        keys = defaults("optimizer", f"--optimizer.name={name}").items()
        rows.append([code(name), ", ".join(code(key) + (value and f" ({value})") for key, value in keys)])
    yield table(["Name", "Keys, with their defaults"], rows)


def schedulers() -> Iterator[str]:
    common = defaults("scheduler", "--scheduler.name=Warmup", "--scheduler.warmup_steps=1")
    warmup = {f"warmup_{name}": field for name, field in fields_of("WarmupOptions").items()}
    yield key_table(common | {"warmup_steps": "`0`"}, fields_of("ScheduleOptions") | warmup)
    for name in choices("scheduler.name"):
        keys = defaults("scheduler", f"--scheduler.name={name}")
        if own := {key: value for key, value in keys.items() if key not in common}:
            yield component(name, own)


def components() -> Iterator[str]:
    for section, names in re.findall(r"Add with --(\w+)\.NAME.*\n((?:  \w+\n)+)", command("--help")):
        yield f"\n## {section}\n\nAdd one with `--{section}.NAME` or `--{section}.NAME.KEY=VALUE`.\n"
        for name in names.split():
            yield component(name, defaults(f"{section}.{name}", f"--{section}.{name}"))


if __name__ == "__main__":
    parts = {part.__name__: "".join(part()) for part in (sections, optimizers, schedulers, components)}
    publish("config.md", Template((ROOT / "scripts/config_reference.md.in").read_text()).substitute(parts))
