"""The options of a study as a whole, and the settings that depend on them."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from dgpath.messages import InputError
from dgpath.plugin.base import Configurable
from dgpath.plugin.options import option
from dgpath.slides.options import PAPER_TILING
from dgpath.training.options import Selection


class StudyOptions(Configurable):
    """What a study compares, and how. In a study file these are top-level keys."""

    name = "study"

    data: str = option("demo", "A manifest, a folder or a dataset's name")
    algo: list[str] = option([], "The arms to compare with ERM")
    backbone: str | list[str] = option("resnet18", "Backbones: a name, timm:NAME or hf:ORG/REPO")
    tune: str | list[str] | None = option(None, "full (the default), frozen, last:N or lora:RANK")
    weights: str = option("pretrained", "pretrained, none, or a file")
    preset: Literal["paper"] | None = option(None, "The setting of the hospital-agnostic learning paper")
    plugins: list[Path] = option([], "Python files with plugins")
    protocol: str | None = option(None, "The plugin that makes the folds. Default: by the next four options")
    holdout: list[str] = option([], "The sites to hold out, one at a time. Default: all but the small ones")
    folds: int | None = option(None, "Put whole sites into this many folds", ge=2)
    test_site: list[str] = option([], "Train one model without these sites, and score each")
    split_column: str | None = option(None, "The column that says train, validation or test")
    min_site_size: int = option(20, "Smaller sites train as one domain, and are not held out", ge=0)
    seeds: int = option(3, "Number of seeds", ge=1, le=1000)
    crop: int | None = option(None, "Cut each patch to its centre of this side", ge=1)
    input_size: int | None = option(
        None, "Then resize it to this side. Default: the backbone's own, if it has one", ge=1, le=4096
    )
    frozen: bool = option(False, "The same as tune=frozen: run the backbone once, and cache its features")
    labels: Literal["slide", "patch", "patient"] | None = option(
        None, "What is scored. Default: slides, where none mixes labels"
    )
    aggregator: str | list[str] | None = option(
        None, "How a slide's tiles give its prediction. Default: pooled on features, mean on pixels"
    )
    matched_baselines: bool = option(True, "Also train ERM under each arm's transforms, as a second baseline")
    search: int = option(0, "Trials of random search for each run; the first has the defaults", ge=0, le=1000)
    select: Selection | None = option(
        None, "How the step and trial are chosen. Default: patient-folds if pooled, else source-validation"
    )
    ensemble: int = option(1, "Members of each model, trained on different patients or seeds", ge=1, le=100)
    final: bool = option(False, "Also train each arm on all sites")
    validation_share: float = option(0.15, "Share of a source site's patients that validates", ge=0, lt=1)
    test_share: float = option(0.15, "Share of a source site's patients that tests", ge=0, lt=1)
    patches_per_cell: int | None = option(None, "Most patches tiled for one site and class", ge=1)
    metric: str | None = option(
        None, "What the verdict is about: balanced_accuracy (the default for classes), accuracy or auc"
    )
    positive: str | int | None = option(
        None, "The class to detect. Default: a class such as `yes`, or the rarer of two"
    )
    threshold: str | float = option(
        "balanced",
        "When a sample is called positive: balanced, sensitivity:0.9, specificity:0.9 or a probability",
    )
    covariates: list[str] = option([], "Also fit a model of these columns, alone and with each arm")
    by: list[str] = option([], "Also score the subgroups of these columns, as COLUMN or COLUMN:CUT")
    local_labels: list[PositiveInt] = option([], "Also score after adapting with this many labelled patients")
    adapter: list[str] = option([], "The adapters for that. Default: anchored")
    min_class_count: int = option(1, "Score only the classes with this many samples at a site", ge=1)
    fbeta: float = option(1.0, "Beta of the F-beta scores", gt=0)
    precision: Literal["auto", "bf16", "fp32"] = option(
        "auto", "auto is bf16 where the hardware is faster in it"
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto is cuda where torch finds it")
    executor: Literal["local", "slurm"] = option("local", "Where jobs run")
    workers: int | None = option(
        None, "Jobs at a time. Default: one a GPU, or what cores and memory allow", ge=1
    )
    threads: int | None = option(None, "Threads for each job. Default: its share of the cores", ge=1)
    checkpoint_seconds: float = option(180, "Time between a run's checkpoints", ge=0)
    strict: bool = option(False, "Stop if any slide cannot be tiled")
    report: bool = option(True, "Write report.html")
    out: Path = option(Path("dgpath-out"), "The study folder")
    cache: Path | None = option(
        None, "Folder for patches, features and weights. Default: DGPATH_CACHE or the user's"
    )
    store: Path | None = option(None, "The --out of an earlier `dgpath tile`, to reuse its patches")

    def check_options(self) -> None:
        if self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share leave no patients to train on. Lower them.")
        if self.frozen and listed(self.tune) not in ([], ["frozen"]):
            raise InputError("--frozen and --tune both say what is trained. List frozen in --tune.")


def listed(value: str | list[str] | None) -> list[str]:
    """The distinct entries of a flag that takes A,B."""
    entries = [value] if isinstance(value, str) else value or []
    return list(dict.fromkeys(name.strip() for entry in entries for name in entry.split(",") if name.strip()))


PAPER: dict[str, Any] = {
    **PAPER_TILING,
    "backbone": "alexnet",
    "weights": "pretrained",
    "precision": "fp32",
    "metric": "accuracy",
    "validation_share": 0.45,
    "test_share": 0.10,
    "patches_per_cell": 70_000,
    "aggregator": "mean",
    "select": "source-validation",
    "min_site_size": 0,
    "train.balance": "sites",
    "alexnet.grid": 6,
    "alexnet.width": 1,
    "train.steps": 1000,
    "train.batch_size": 432,
    "train.lr": 1e-5,
    "train.weight_decay": 0,
    "train.schedule": "constant",
    "train.augment": [],
    "masf.inner_lr": 1e-5,
    "masf.clip_norm": 2,
    "masf.beta1": 1,
    "masf.beta2": 0.005,
    "masf.metric_widths": [1024, 256],
    "triplet.margin": 10,
    "symmetric_kl.temperature": 2,
}
