"""`dgpath inspect`."""

import json
from typing import Annotated

from typer import Argument

from dgpath.cli import flags


def command(
    data: Annotated[str, Argument(help="A manifest, a folder of site/class folders, or a dataset's name.")],
    as_json: flags.Json = False,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    slide_column: flags.SlideColumn = None,
    clinical: flags.Clinical = None,
    root: flags.Root = None,
    task: flags.Task = None,
    time_column: flags.TimeColumn = None,
    event_column: flags.EventColumn = None,
    where: flags.Where = None,
    merge: flags.Merge = None,
    settings: flags.Set = None,
    plugin: flags.PluginFiles = None,
) -> None:
    """Count a cohort by site and class, and say what in it would distort a benchmark.

    Example: `dgpath inspect cohort.csv --where sex=female`
    """
    from dgpath.console import make_console
    from dgpath.data.inspection import inspect_cohort
    from dgpath.data.inspection_view import print_inspection
    from dgpath.data.loading import load_cohort
    from dgpath.plugin.registry import registry
    from dgpath.plugin.settings import Settings, parse_assignments

    for path in plugin or ():
        registry().add(path)
    cohort = load_cohort(
        data,
        settings=Settings(parse_assignments(settings or ()), sections=("table",)),
        allow_missing=True,
        path_column=path_column,
        label_column=label_column,
        site_column=site_column,
        patient_column=patient_column,
        slide_column=slide_column,
        clinical=clinical,
        root=root,
        task=task,
        time_column=time_column,
        event_column=event_column,
        where=where or None,
        merge=merge or None,
    )
    inspection = inspect_cohort(cohort, every_slide=True)
    if as_json:
        print(json.dumps({"format": 1, **vars(inspection)}, indent=1))
    else:
        print_inspection(inspection, make_console())
