"""`dgpath fetch`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.cli import flags


def command(
    name: Annotated[str, Argument(help="The dataset, such as tcga-rcc.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Where it goes. Default: the cache.")] = None,
    existing: Annotated[
        Path | None, Option(metavar="DIR", help="List slides that you already have; download nothing.")
    ] = None,
    sample_sheet: Annotated[
        Path | None, Option(metavar="FILE", help="List the slides of a GDC sample sheet; download nothing.")
    ] = None,
    settings: flags.Set = None,
    plugin: flags.PluginFiles = None,
) -> None:
    """Download a public dataset and write its manifest. Run it again to resume.

    Example: `dgpath fetch tcga-rcc --out tcga`
    """
    from dgpath.console import make_console
    from dgpath.files import default_cache, make_folder
    from dgpath.plugin.registry import registry
    from dgpath.plugin.settings import Settings, parse_assignments

    for path in plugin or ():
        registry().add(path)
    given = flags.given(existing=existing, sample_sheet=sample_sheet)
    dataset = Settings(parse_assignments(settings or ())).create("dataset", name, given)
    console = make_console()
    folder = make_folder(out or default_cache() / "datasets" / name)
    data = dataset.fetch(folder, lambda line: console.print(line, soft_wrap=True))
    console.print(f"Next: dgpath bench --data {shlex.quote(str(data))}", soft_wrap=True)
