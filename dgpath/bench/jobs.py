"""What is sent to a worker: plain values that say all it needs."""

from dataclasses import dataclass
from pathlib import Path

from dgpath.bench.arms import Recipe
from dgpath.bench.options import Selection
from dgpath.bench.prepared import Prepared, load_prepared
from dgpath.data.cohort import ItemKind
from dgpath.training.card import Geometry, ModelCard, Spec
from dgpath.training.runtime import Runtime, fastest_precision

RUN_FORMAT = 1
RUN_FILE = "run.json"


@dataclass(frozen=True)
class Shared:
    """What all of a study's jobs have in common."""

    cohort_file: Path
    kind: ItemKind
    backbone: Spec | None
    weights: Path | None
    device: str
    precision: str
    threads: int | None
    progress_folder: Path

    @property
    def cohort(self) -> Prepared:
        return load_prepared(self.cohort_file, self.kind)

    @property
    def runtime(self) -> Runtime:
        """Settled in the job: a cluster's nodes differ from the machine that submits."""
        automatic = fastest_precision(self.device)
        return Runtime(self.device, automatic if self.precision == "auto" else self.precision, self.threads)


@dataclass(frozen=True)
class FeatureJob:
    """One site's frozen features. View 0 is not augmented. Transforms are fitted without ``holdout``."""

    shared: Shared
    path: Path
    site: str
    holdout: str | None
    geometry: Geometry
    transforms: list[Spec]
    view: int


@dataclass(frozen=True)
class RunJob:
    """One arm, seed and held-out site. A final model has no ``holdout``.

    ``card`` describes the first of the ``trials``. ``features`` are each site's cached views, where frozen.
    """

    shared: Shared
    folder: Path
    arm: str
    seed: int
    holdout: str | None
    card: ModelCard
    trials: list[Recipe]
    select: Selection
    shares: tuple[float, float]
    features: dict[str, list[Path]]
    checkpoint_seconds: float

    @property
    def is_done(self) -> bool:
        return (self.folder / RUN_FILE).exists()

    @property
    def title(self) -> str:
        return f"{self.arm}, seed {self.seed}, " + (
            f"holding out {self.holdout}" if self.holdout else "all sites"
        )
