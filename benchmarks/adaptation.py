"""What `check-site`, `adapt` and `predict` do at hospitals that a model has never seen.

    python benchmarks/adaptation.py kidney.csv --other lung.csv --out /tmp/adaptation

Each site with enough patients is held out in turn. The suggested patients get their labels from the manifest,
and the rest are predicted before and after. `--other` is a cohort that the models should find unfamiliar.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

import dgpath


def at_site(model: Path, rows: pd.DataFrame, out: Path, options: argparse.Namespace) -> pd.DataFrame:
    """The unlabelled rows' truth, whether each is unfamiliar, and each model's call."""
    check = dgpath.check_site(
        model, rows.drop(columns="label"), out / "check", suggest=options.suggest, quiet=True
    )
    labelled = check.to_label.assign(label=check.to_label["path"].map(rows.set_index("path")["label"]))
    dgpath.write_csv(labelled, out / "labelled.csv")
    rest = rows[~rows["path"].isin(labelled["path"])]
    table = dgpath.predict(model, rest, out / "before", quiet=True)[["label", "predicted"]]
    for name in options.adapter.split(","):
        dgpath.adapt(model, out / "labelled.csv", out / name, adapter=name, quiet=True)
        table[name] = dgpath.predict(out / name, rest, out / "after", quiet=True)["predicted"]
    return table.assign(unfamiliar=check.unfamiliar_share, size=len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--other")
    parser.add_argument("--least-patients", type=int, default=40)
    parser.add_argument("--suggest", type=int, default=10)
    parser.add_argument("--adapter", default="anchored,refit,prototypes")
    parser.add_argument("--study", type=json.loads, default={}, help="keywords of run_study, as JSON")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "y_pred contains classes not in y_true")  # A site may lack a class.

    items = dgpath.load_cohort(options.data).items
    owners = items["patient"].where(items["patient"] != "", items["id"])
    sizes = owners.groupby(items["site"]).nunique()
    sites = sizes.index[sizes >= options.least_patients].tolist()
    flags = {"holdout": sites, "seeds": 1, "report": False, "quiet": True} | options.study
    study = dgpath.run_study(options.data, "erm", out=options.out / "study", **flags)

    tables, others = {}, []
    for number, run in enumerate(study.results["runs"]):
        model, out = study.folder / run["folder"], options.out / f"site-{number}"
        rows = items.loc[items["site"] == run["holdout"], ["path", "patient", "slide", "label"]]
        tables[run["holdout"], run["seed"]] = at_site(model, rows, out, options)
        if options.other:
            others.append(dgpath.check_site(model, options.other, out / "other", quiet=True).unfamiliar_share)

    def scores(table: pd.DataFrame) -> str:
        names = ["predicted", *options.adapter.split(",")]
        return "  ".join(
            f"{100 * balanced_accuracy_score(table['label'], table[name]):10.1f}" for name in names
        )

    print(
        f"{'':32}{'unfamiliar':>12}{'before':>10}  "
        + "  ".join(f"{name:>10}" for name in options.adapter.split(","))
    )
    for (site, _), table in tables.items():
        print(f"{site:32.32}{table['unfamiliar'][0]:12.1%}{scores(table)}")
    shares = pd.DataFrame([table.iloc[0] for table in tables.values()])
    unfamiliar = (shares["unfamiliar"] * shares["size"]).sum() / shares["size"].sum()
    print(f"{'Pooled':32}{unfamiliar:12.1%}{scores(pd.concat(tables.values()))}")
    if others:
        print(f"Other cohort unfamiliar: {np.mean(others):.1%} ({min(others):.1%} to {max(others):.1%})")


if __name__ == "__main__":
    main()
