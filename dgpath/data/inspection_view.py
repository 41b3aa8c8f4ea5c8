"""An inspection in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from dgpath.console import warn
from dgpath.data.inspection import Inspection
from dgpath.data.wording import counted

_MOST_MISSING_SHOWN = 20
_NOUNS = {"slides": "slide", "patches": "patch", "features": "feature file"}


def print_inspection(inspection: Inspection, console: Console) -> None:
    counts = inspection.counts
    labels = sorted({label for row in counts.values() for label in row}, key=str.casefold)
    total = sum(sum(row.values()) for row in counts.values())
    console.print(
        f"{inspection.name}{' (synthetic)' if inspection.synthetic else ''}: "
        f"{counted(total, _NOUNS[inspection.kind])}, {counted(len(counts), 'site')}, "
        f"{counted(len(labels), 'class')}. Labels are per {inspection.label_level}."
    )

    known = {
        name: cells for name in ("patients", "slides", "patches") if (cells := getattr(inspection, name))
    }
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("Site", "Class"):
        table.add_column(title, overflow="fold")
    for name in known:
        table.add_column(name.capitalize(), justify="right")
    for site in counts:
        for label in labels:
            figures = [f"{cells[site].get(label, 0):,}" for cells in known.values()]
            table.add_row(site if label == labels[0] else "", label, *figures)
    console.print(table)

    for site, slides in inspection.resolutions.items():
        listed = ", ".join(f"{mpp} ({counted(n, 'slide')})" for mpp, n in slides.items())
        console.print(f"µm/px at {site}: {listed}", soft_wrap=True)
    console.print(
        f"Balanced accuracy from the site alone: {inspection.site_only_score:.0%} "
        f"(chance is {1 / len(labels):.0%})."
    )
    for path in inspection.missing[:_MOST_MISSING_SHOWN]:
        console.print(f"Missing: {path}", soft_wrap=True)
    if len(inspection.missing) > _MOST_MISSING_SHOWN:
        console.print(f"--json lists all {len(inspection.missing):,} missing files.")
    for warning in inspection.warnings:
        warn(console, warning)
    if not inspection.warnings:
        console.print("No warnings.")
