"""Write the references of commands and plugins from the code. With --check, fail if one is out of date."""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer

from dgpath.cli.app import app
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.listing import list_plugins, option_facts

NOTICE = "<!-- Written by docs/generate.py from the code. Change the code, then run `make docs`. -->"
PLACEHOLDERS = {int: "N", float: "X", str: "NAME", Path: "PATH"}


def commands_page() -> Iterator[str]:
    commands = typer.main.get_group(app).commands
    yield "# Commands"
    yield (
        "The exit status is 0 when a command is done, 2 when the input is wrong, and 1 for anything else. "
        "The [plugin reference](plugin-reference.md) lists the options that `--set` takes."
    )
    yield table(
        ("Command", "What it does"),
        ((f"[`{name}`](#dgpath-{name})", summary(command.help)) for name, command in commands.items()),
    )
    for name, command in commands.items():
        hints = get_type_hints(inspect.unwrap(command.callback))
        panels: dict[str | None, list[tuple[str, str]]] = {}
        for parameter in command.params:
            row = f"`{usage(parameter, hints[parameter.name])}`", parameter.help or ""
            panels.setdefault(parameter.rich_help_panel, []).append(row)
        yield f"## dgpath {name}"
        yield prose(command.help)
        for panel, rows in panels.items():
            yield table((panel or "Argument or flag", "Meaning"), rows)


def usage(parameter: Any, hint: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    if parameter.is_flag:
        return ", ".join(parameter.opts + parameter.secondary_opts)
    while get_args(hint):
        hint = get_args(hint)[0]
    return f"{', '.join(parameter.opts)} {parameter.metavar or PLACEHOLDERS[hint]}"


def plugins_page() -> Iterator[str]:
    listing = list_plugins()
    for broken in filter(is_built_in, listing["broken"]):
        sys.exit(broken["error"])
    groups = {
        plural.replace("_", " ").capitalize(): list(filter(is_built_in, listing[plural]))
        for plural in (*KINDS.values(), "sections")
    }
    yield "# Plugin reference"
    yield (
        "Every built-in plugin and section of options, as `dgpath plugins` lists them. Set an option with "
        "`--set NAME.KEY=VALUE` or in a study file. `--search` draws from the ranges in the Search column. "
        "To add your own, see [Writing plugins](plugins.md)."
    )
    yield table(
        ("Kind", "Names"),
        (
            (f"[{title}](#{title.lower().replace(' ', '-')})", ", ".join(f"`{e['name']}`" for e in entries))
            for title, entries in groups.items()
        ),
    )
    for title, entries in groups.items():
        yield f"## {title}"
        for entry in entries:
            yield f"### {entry['name']}"
            yield prose(entry["description"])
            if entry["facts"]:
                yield prose("; ".join(f"{key}: {value}" for key, value in entry["facts"].items()))
            if entry["options"]:
                yield table(("Option", "Default", "Values", "Search", "Meaning"), option_rows(entry))


def is_built_in(entry: dict[str, Any]) -> bool:
    return entry.get("origin", "dgpath").split()[0] == "dgpath"


def option_rows(entry: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for option in entry["options"]:
        default, values = option_facts(option)
        path = f"{entry['name']}.{option['name']}"
        yield f"`{path}`", f"`{default}`", values, option["search"] or "", option["help"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(prose(cell).replace("|", r"\|") for cell in row) for row in (header, *rows)]
    first, *rest = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def summary(text: str) -> str:
    return re.split(r"(?<=\.)\s", prose(text))[0]


def prose(text: str) -> str:
    """A line for each paragraph. Outside code, `<slide>` would vanish as an HTML tag."""
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return re.sub(r"(`+).*?\1|<", lambda match: match[0] if match[1] else "&lt;", text)


PAGES: dict[str, Callable[[], Iterator[str]]] = {
    "commands.md": commands_page,
    "plugin-reference.md": plugins_page,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check
    for name, paragraphs in PAGES.items():
        path, text = Path(__file__).parent / name, "\n\n".join([NOTICE, *paragraphs()]) + "\n"
        if not check:
            path.write_text(text, encoding="utf-8")
        elif not path.is_file() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{name} is out of date. Run `make docs`.")


if __name__ == "__main__":
    main()
