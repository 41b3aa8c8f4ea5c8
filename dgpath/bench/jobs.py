"""What is sent to a worker: plain values that say all it needs."""

from dataclasses import dataclass
from pathlib import Path

from dgpath.bench.arms import Recipe
from dgpath.data.cohort import Cohort, ItemKind
from dgpath.data.indexed import load_indexed
from dgpath.training.card import Geometry, ModelCard, Spec
from dgpath.training.runtime import Runtime, fastest_precision


@dataclass(frozen=True)
class Shared:
    """What all of a study's jobs have in common."""

    out: Path
    cohort_file: Path
    kind: ItemKind
    task: str
    device: str
    threads: int | None

    @property
    def cohort(self) -> Cohort:
        return load_indexed(self.cohort_file, self.kind, self.task)

    @property
    def progress_folder(self) -> Path:
        return self.out / ".progress"

    def runtime(self, precision: str) -> Runtime:
        """``auto`` is left only on a cluster, whose nodes differ from the machine that submits."""
        return Runtime(
            self.device, fastest_precision(self.device) if precision == "auto" else precision, self.threads
        )


@dataclass(frozen=True)
class FeatureJob:
    """One site's frozen features. View 0 is not augmented. Transforms are fitted on the fold's training."""

    shared: Shared
    path: Path
    site: str
    fold_file: Path
    backbone: Spec
    weights: Path | None
    precision: str
    geometry: Geometry
    transforms: list[Spec]
    view: int


@dataclass(frozen=True)
class Run:
    """One arm, seed and fold. A final model holds out nothing, and its ``fold`` has no name.

    ``card`` describes the first of the ``trials``. ``features`` are each site's cached views under a frozen
    backbone, and ``pooled`` the same with a row for each slide. ``metric`` is what selection goes by.
    """

    shared: Shared
    folder: Path
    arm: str
    seed: int
    fold: str
    fold_file: Path
    holdouts: list[str]
    card: ModelCard
    trials: list[Recipe]
    weights: Path | None
    metric: str | None
    features: dict[str, list[Path]]
    pooled: dict[str, list[Path]]
    checkpoint_seconds: float

    @property
    def title(self) -> str:
        return f"{self.arm}, seed {self.seed}, " + (f"holding out {self.fold}" if self.fold else "all sites")

    @property
    def name(self) -> str:
        return f"{self.folder.parents[1].name}-{self.folder.name}"
