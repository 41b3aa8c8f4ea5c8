"""An inspection in the terminal."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from dgpath.cohort.cohort import counted_items
from dgpath.cohort.inspection import Counts, Inspection
from dgpath.cohort.targets import TARGETS
from dgpath.messages import counted, some, warn

_MOST_MISSING_SHOWN = 20
_MOST_DETAILED_ROWS = 24
_MOST_RESOLUTION_LINES = 8
_NARROWEST_SITE = 14


def print_inspection(inspection: Inspection, console: Console) -> None:
    counts, strata = inspection.counts, inspection.strata
    noun = "class" if TARGETS[inspection.task].balances_strata else "outcome group"
    total = sum(sum(row.values()) for row in counts.values())
    console.print(
        f"{inspection.name}{' (synthetic)' if inspection.synthetic else ''}: "
        f"{counted_items(total, inspection.kind)}, {counted(len(counts), 'site')}, "
        f"{counted(len(strata), noun)}. Labels are per {inspection.label_level}."
    )
    if len(counts) * len(strata) <= _MOST_DETAILED_ROWS:
        console.print(_row_for_each_stratum(inspection, noun))
    else:
        console.print(_row_for_each_site(inspection, noun, console.width))

    for line in _resolution_lines(inspection):
        console.print(line, soft_wrap=True)
    if inspection.covariates:
        console.print(f"Other columns: {some(inspection.covariates, 12)}.")
    console.print(
        f"Balanced accuracy from the site alone: {inspection.site_only_score:.0%} "
        f"(chance is {1 / len(strata):.0%})."
    )
    for path in inspection.missing[:_MOST_MISSING_SHOWN]:
        console.print(f"Missing: {path}", soft_wrap=True)
    if len(inspection.missing) > _MOST_MISSING_SHOWN:
        console.print(f"--json lists all {len(inspection.missing):,} missing files.")
    for warning in inspection.warnings:
        warn(console, warning)
    if not inspection.warnings:
        console.print("No warnings.")


def _known(inspection: Inspection) -> list[str]:
    return [name for name in ("patients", "slides", "patches") if getattr(inspection, name)]


def _row_for_each_stratum(inspection: Inspection, noun: str) -> Table:
    table, known = Table(box=box.SIMPLE_HEAD), _known(inspection)
    for title in ("Site", noun.capitalize()):
        table.add_column(title, overflow="fold")
    for name in known:
        table.add_column(name.capitalize(), justify="right")
    for site in inspection.counts:
        for label in inspection.strata:
            figures = [f"{getattr(inspection, name)[site].get(label, 0):,}" for name in known]
            table.add_row(site if label == inspection.strata[0] else "", label, *figures)
    return table


def _row_for_each_site(inspection: Inspection, noun: str, width: int) -> Table:
    """Largest site first, with what is scored in each stratum: in columns if they fit, or else as a list."""
    scored = (inspection.slides if inspection.label_level == "slide" else None) or inspection.counts
    unit = "Slides" if inspection.label_level == "slide" else "Patches"
    sites = sorted(scored, key=lambda site: -sum(scored[site].values()))

    def column(title: str, figures: Counts, key: str) -> list[str]:
        values = [figures.get(site, {}).get(key, 0) for site in sites]
        return [title, *(f"{value:,}" if value else "-" for value in values), f"{sum(values):,}"]

    def span(columns: list[list[str]]) -> int:
        return sum(max(map(cell_len, cells)) + 2 for cells in columns)

    totals = [column(name.capitalize(), inspection.totals, name) for name in _known(inspection)]
    strata = [column(label, scored, label) for label in inspection.strata]
    longest = max(map(cell_len, ["Site", *sites]))
    fits = span(totals + strata) + min(longest, _NARROWEST_SITE) <= width
    room = width - span(totals + strata) if fits else width // 3
    names = ["Site", *_shortened(sites, room), "All"]

    caption = f"{unit} by {noun} are on the right." if fits else None
    table = Table(
        box=box.SIMPLE_HEAD, show_footer=True, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    table.caption, table.caption_justify = caption, "left"
    table.add_column(names[0], names[-1], overflow="fold")
    columns = totals + strata if fits else totals
    for cells in columns:
        table.add_column(cells[0], cells[-1], justify="right", no_wrap=True)
    if not fits:
        lists = [
            ", ".join(f"{cells[0]} {cells[row]}" for cells in strata if cells[row] != "-")
            for row in range(1, len(sites) + 2)
        ]
        table.add_column(f"{unit} by {noun}", lists[-1], overflow="fold")
        columns = [*columns, ["", *lists]]
    for row in range(1, len(sites) + 1):
        table.add_row(names[row], *(cells[row] for cells in columns))
    return table


def _shortened(names: list[str], room: int) -> list[str]:
    """Each name in ``room`` letters, without its middle, unless two would then look the same."""
    head = room * 2 // 3
    short = [name if len(name) <= room else f"{name[:head]}…{name[head + 1 - room :]}" for name in names]
    uses = Counter(short)
    return [each if uses[each] == 1 else name for name, each in zip(names, short, strict=True)]


def _resolution_lines(inspection: Inspection) -> Iterator[str]:
    if len(inspection.resolutions) <= _MOST_RESOLUTION_LINES:
        for site, slides in inspection.resolutions.items():
            listed = ", ".join(f"{mpp} ({counted(n, 'slide')})" for mpp, n in slides.items())
            yield f"µm/px at {site}: {listed}"
        return
    for mpp in sorted({mpp for slides in inspection.resolutions.values() for mpp in slides}):
        at = {site: slides[mpp] for site, slides in inspection.resolutions.items() if mpp in slides}
        yield f"µm/px {mpp}: {counted(sum(at.values()), 'slide')} at {some(at)}"
