"""`dgpath adapt`: a new model for one site, from a model and a few of that site's labelled patients."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgpath.cohort.targets import Classification, Target
from dgpath.deploy.adapter import DEFAULT_ADAPTER, Adapter, NewSite, adapted_logits, fitted, values_of
from dgpath.deploy.applying import Scorer, bags_of
from dgpath.deploy.choice import AT_RANDOM, BY_CLUSTERING, CHOSEN_BY, TO_LABEL
from dgpath.deploy.inputs import Deployment, Inputs, find_inputs, prepare_inputs
from dgpath.deploy.labels import has_label, share_labels, unknown_classes
from dgpath.deploy.seen import SeenPatients, seen_warnings, were_all_clustered
from dgpath.deploy.sources import SourceSummary
from dgpath.deploy.threshold import LocalThreshold
from dgpath.messages import InputError, counted, some, unknown_name, warn
from dgpath.storage import file_digest
from dgpath.tables.titles import stands_for
from dgpath.training.model import Model, Scored
from dgpath.training.model_files import BACKBONE_FILE, CARD_FILE, SUMMARY_FILE, WEIGHTS_FILE

_MODEL_FILES = (CARD_FILE, WEIGHTS_FILE, SUMMARY_FILE, BACKBONE_FILE)
_RECALIBRATION = "offset"
_ANOTHER_ENCODER = 3.0  # This is a distance. Slides of another organ lie within about half of it.


def adapt(
    model: str | Path | Model,
    data: Any,
    out: str | Path,
    *,
    adapter: str | None = None,
    threshold: str | float | None = None,
    positive: str | None = None,
    **options: Any,
) -> Model:
    """Adapt a model to a new site, as ``dgpath adapt`` does. The original is left as it is.

    Args:
        model: A model's folder, or a loaded model.
        data: ``to_label.csv`` filled in, or any manifest or DataFrame. Rows with no label are left out.
        out: The new model's folder.
        adapter: The name of an adapter plugin. Default: ``anchored``. Its options go in ``settings``.
        threshold: ``balanced``, ``sensitivity:X``, ``specificity:X`` or a probability. Patients drawn at
            random then set the threshold and the prevalence, and only the others fit the adapter.
        positive: The class that the threshold is for. Default: the model's positive class.
        options: As for `predict`: ``settings``, ``plugins``, ``device``, ``workers``, ``cache``, ``quiet``,
            ``batch_size``, ``features``, and the flags of tiling and tables.

    Returns:
        The new model. ``card.notes["adaptations"]`` says how it was made.

    Raises:
        InputError: The labels are too few for the ``threshold``, or their patients were chosen by clustering.

    >>> import dgpath, numpy as np, pandas as pd, tempfile
    >>> table = pd.DataFrame({"site": ["north"] * 20 + ["south"] * 20, "label": ["normal", "tumor"] * 20})
    >>> known, new = np.random.default_rng(0).normal(size=(2, 40, 8)) + [[0], [9]] * 20
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     flags = {"cache": folder, "workers": 1, "quiet": True}
    ...     study = {"out": folder, "holdout": "north", "seeds": 1, "final": True, "report": False}
    ...     _ = dgpath.run_study(table, "erm", features=known, **study, **flags)
    ...     model, out = f"{folder}/final/erm", f"{folder}/adapted"
    ...     adapted = adapt(model, table[:10].assign(site="east"), out, features=new[:10], **flags)
    >>> adapted.card.notes["adaptations"][0]["labels"]
    {'normal': 5, 'tumor': 5}
    """
    job = Deployment.of("adapt", model, out, **options)
    model, level = job.model, job.model.card.labels
    method: Adapter = job.settings.create("adapter", adapter or DEFAULT_ADAPTER)
    method.require(model.target)
    wanted = _wanted_threshold(model, threshold, positive)
    sources, seen = SourceSummary.of(model), SeenPatients(job)
    _check_out(job)
    inputs = prepare_inputs(job, _labelled(find_inputs(job, data), model.target, level))
    scorer = Scorer(job, inputs, level, maps=False)
    scored = Scored(*map(np.concatenate, zip(*(group.scored for group in scorer.groups()), strict=True)))
    rows, roles = scorer.rows(), seen.roles(inputs)
    scorer.warn_of_files()
    warnings = _check_distances(sources.distances(scored.descriptors), inputs) + _absent_classes(
        rows, model.target
    )
    for message in warnings + seen_warnings(inputs.items, roles):
        warn(job.console, message)

    adapting = _Adapting(model, rows, scored.descriptors, scored.logits)
    if wanted is None:
        job.say(adapting.add(method, np.ones(len(rows), bool)))
    else:
        # The patients that set a threshold must be new to the model, so they cannot also fit the adapter.
        is_clustered = _is_clustered(job, inputs, data)[rows.index].to_numpy()
        is_random = ~is_clustered & (roles[rows.index] == "").to_numpy()
        wanted.require_enough(rows[is_random], clustered=rows["owner"][is_clustered].nunique())
        if is_clustered.any():
            job.say(adapting.add(method, is_clustered))
        elif adapter not in (None, _RECALIBRATION):
            raise InputError(
                f"All these patients are needed for the threshold, which leaves none to fit {adapter}. Leave "
                "out --adapter, or first adapt on other patients and then set the adapted model's threshold."
            )
        adapting.add(job.settings.create("adapter", _RECALIBRATION), is_random)
        job.say(adapting.set_threshold(wanted, is_random))
    with job.out.staged(*_MODEL_FILES) as stage:
        adapting.model.write(stage)
        seen.remember(adapting.model, inputs)
    job.say(f"The new model is in {out}. Use it at this site only.\n{job.footnote}")
    return adapting.model


@dataclass
class _Adapting:
    """A ``model`` on its way to being adapted, with its present ``logits`` for the labelled ``rows``."""

    model: Model
    rows: pd.DataFrame
    descriptors: np.ndarray
    logits: np.ndarray

    def add(self, method: Adapter, which: np.ndarray) -> str:
        """Fit one more adapter to ``which`` of the rows, and say how much it changed their predictions."""
        model, target, rows = self.model, self.model.target, self.rows[which].reset_index(drop=True)
        site = NewSite.of(rows, self.descriptors[which], self.logits[which], SourceSummary.of(model), target)
        method, before = fitted(method, site), values_of(model, self.logits[which])
        self.logits = adapted_logits(method, self.descriptors, self.logits)
        if not np.isfinite(self.logits).all():
            raise InputError(
                f"The adapter {method.name} gave NaN or infinity. Try `dgpath check-plugin {method.name}`."
            )
        after, strata = values_of(model, self.logits[which]), target.strata(rows)
        counts = np.bincount(strata, minlength=len(target.stratum_names))
        # The record goes into the model's folder, so it names no patient and no path.
        record = {
            "adapter": method.name,
            "from": {"weights": model.folder and file_digest(model.folder / WEIGHTS_FILE)},
            "patients": rows["owner"].nunique(),
            "labels": dict(zip(target.stratum_names, counts.tolist(), strict=True)),
            "mean_change": float(np.abs(after - before).max(1).mean()),
        }
        self.model = model.with_adapter(
            method, adaptations=[*model.card.notes.get("adaptations", []), record]
        )
        return _in_words(record, target, before, after, strata)

    def set_threshold(self, wanted: LocalThreshold, which: np.ndarray) -> str:
        """Take the class shares and the threshold from ``which`` of the rows, and say what to expect."""
        target, chance = wanted.fit(self.rows[which], self.logits[which])
        self.model = self.model.with_target(target)
        self.model.card.notes["adaptations"][-1] |= {"threshold": str(wanted.rule), "confidence": chance}
        return wanted.describe(target, chance, self.rows["owner"][which].nunique())


def _wanted_threshold(
    model: Model, threshold: str | float | None, positive: str | None
) -> LocalThreshold | None:
    if threshold is not None:
        return LocalThreshold.of(model.target, threshold, positive)
    if positive is not None:
        raise InputError("--positive names the class that a threshold is for. Add --threshold.")
    if any("threshold" in each for each in model.card.notes.get("adaptations", ())):
        raise InputError(
            "This model has a local threshold, which would no longer hold once it is adapted. Adapt the "
            "original model, with --threshold and all your labels."
        )
    return None


def _check_out(job: Deployment) -> None:
    """Another model must not move to ``history/``, where it would be shared along with the new one."""
    out, original = job.out, job.model.folder
    if original and out.path.is_relative_to(original):
        raise InputError(
            f"--out {out.path} is in the original model's folder, which stays as it is. Choose another."
        )
    for name in _MODEL_FILES:
        if (out.path / name).exists() and not out.is_unchanged(name):
            raise InputError(
                f"{out.path} holds a {name} that is not from dgpath adapt. Choose another --out."
            )


def _labelled(inputs: Inputs, target: Target, level: str) -> Inputs:
    """The files that have a label. One row's label serves all files of its slide or patient."""
    items = inputs.items
    filled = items[has_label(items, target)]
    if filled.empty:
        names = f" with one of: {some(target.output_names, 20)}" if target.width > 1 else ""
        raise InputError(
            f"No row has a label. Fill in the column {' and '.join(target.columns)}{names}. If the labels "
            f"are in another column, name it with --{target.columns[0]}-column."
        )
    for label in unknown_classes(filled, target):
        ids = filled["id"][filled["label"] == label]
        raise InputError(
            f"{some(ids)}: {unknown_name('class', label, target.output_names)} "
            "Adapting cannot add a class: correct the label, or empty its cell."
        )
    items = share_labels(items, bags_of(inputs, level), target, level)
    is_kept, warnings = has_label(items, target), list(inputs.warnings)
    if len(empty := items["id"][~is_kept]):
        warnings.append(f"Left out {counted(len(empty), 'row')} with no label: {some(empty)}.")
    return replace(inputs, items=items[is_kept].reset_index(drop=True), warnings=warnings)


def _is_clustered(job: Deployment, inputs: Inputs, data: Any) -> pd.Series:
    """For each file, whether `check_site` chose its patient to stand for a cluster."""
    items, marks = inputs.items, pd.Series("", inputs.items.index)
    for title in (title for title in inputs.covariates if stands_for(CHOSEN_BY, str(title))):
        marks = items["id"].map(inputs.covariates[title]).str.strip().str.lower()
    is_clustered, unmarked = marks == BY_CLUSTERING, items[~marks.isin([BY_CLUSTERING, AT_RANDOM])]
    # Earlier releases only ever chose by clustering, and did not mark their table.
    is_earlier = isinstance(data, str | Path) and Path(data).stem == Path(TO_LABEL).stem and not marks.any()
    if is_earlier or were_all_clustered(job, unmarked):
        is_clustered[unmarked.index] = True
    return items["owner"].isin(items["owner"][is_clustered])


def _check_distances(distances: np.ndarray, inputs: Inputs) -> list[str]:
    if inputs.kind == "features" and distances.min() > _ANOTHER_ENCODER:
        raise InputError(
            f"These features are nothing like the model's sources: the nearest is {distances.min():.1f} "
            "times as far as an unfamiliar slide. They seem to be another encoder's. Use the study's."
        )
    if (share := (distances > 1).mean()) <= 0.5:
        return []
    return [
        f"Of what was labelled, {share:.0%} is unfamiliar to the model. Adapting cannot make up for another "
        "organ, resolution or encoder: check those first."
    ]


def _absent_classes(rows: pd.DataFrame, target: Target) -> list[str]:
    if target.width == 1 or not (absent := sorted(set(target.output_names) - set(rows["label"]))):
        return []
    only = f"All labels are of one class, {rows['label'].iloc[0]}. " if rows["label"].nunique() == 1 else ""
    return [
        f"{only}No label is {some(absent, 10)}. If this site has such patients, label some and adapt again."
    ]


def _in_words(
    record: dict[str, Any], target: Target, before: np.ndarray, after: np.ndarray, labels: np.ndarray
) -> str:
    counts = ", ".join(f"{name} {count:,}" for name, count in record["labels"].items())
    patients = counted(record["patients"], "patient")
    text = f"Adapted on {patients}, by the adapter {record['adapter']}. Labels: {counts}."
    if not isinstance(target, Classification):
        return f"{text} Their predictions changed by {record['mean_change']:.3g} on average."
    old, new = target.calls(before), target.calls(after)
    return (
        f"{text} Their probabilities changed by {100 * record['mean_change']:.1f} points on average, and "
        f"{(old != new).sum():,} of {counted(len(labels), 'call')} changed. The model agreed with "
        f"{(old == labels).sum():,} before and agrees with {(new == labels).sum():,} now. It was fitted to "
        "these, so that is no estimate of its accuracy."
    )
