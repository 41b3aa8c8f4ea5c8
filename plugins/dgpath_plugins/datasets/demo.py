"""The built-in synthetic cohort."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

from dgpath import Cohort, Dataset, InputError, option
from dgpath_plugins.datasets.demo_scanner import HOSPITALS, scan, write_slide
from dgpath_plugins.datasets.demo_tissue import SUBTYPES, draw_patient, draw_section

# An AlexNet of a quarter of the width takes enough steps to learn the subtypes within minutes on two cores.
_SETTINGS = {
    "weights": "none",
    "seeds": 1,
    "tile.size": 64,
    "tile.max_patches": 16,
    "alexnet.grid": 1,
    "alexnet.width": 0.25,
    "train.steps": 300,
    "train.evaluations": 4,
    "train.batch_size": 27,
    "train.lr": 5e-4,
}


class _Case(NamedTuple):
    """One slide: the ``section``-th of the ``number``-th patient with this hospital and subtype."""

    site: str
    label: str
    number: int
    section: int

    @property
    def patient(self) -> str:
        return f"{self.site}-{self.label}-{self.number + 1:02}"

    @property
    def slide(self) -> str:
        return f"{self.patient}-{self.section + 1}"


class Demo(Dataset):
    """Synthetic slides: four hospitals with their own stain, blur and compression, and three subtypes.

    The subtypes differ in the shape of their cells and not in mean colour. Nothing is downloaded.
    """

    name = "demo"
    check_settings: ClassVar = {"patients": 2}

    patients: int = option(9, "Patients for each hospital and subtype", ge=1, le=1000)
    seed: int = option(0, "Seed of the drawing", ge=0)

    def load(self, folder: Path) -> Cohort:
        folder = folder.resolve() / self._key()
        cases = [
            _Case(site, label, number, section)
            for site in HOSPITALS
            for label in SUBTYPES
            for number in range(self.patients)
            for section in range(2 if number % 8 == 1 else 1)
        ]
        paths = [folder / f"{case.slide}.svs" for case in cases]
        if not all(path.exists() for path in paths):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder / ".lock"), ThreadPoolExecutor(4) as pool:
                    list(pool.map(self._write_if_missing, cases, paths))
            except OSError as error:
                raise InputError(
                    f"Cannot write the demo's slides to {folder} ({error.strerror}). Choose another --cache."
                ) from error
        items = pd.DataFrame(
            {
                "id": case.slide,
                "path": str(path),
                "site": case.site,
                "label": case.label,
                "patient": case.patient,
                "slide": case.slide,
                "mpp": np.nan,  # Each file states its own.
            }
            for case, path in zip(cases, paths, strict=True)
        )
        return Cohort(self.name, "slides", items, synthetic=True, settings=dict(_SETTINGS))

    def _key(self) -> str:
        key = hashlib.sha256(json.dumps(self.options, sort_keys=True).encode())
        for source in sorted(Path(__file__).parent.glob("demo*.py")):
            key.update(source.read_bytes())
        return key.hexdigest()[:16]

    def _write_if_missing(self, case: _Case, path: Path) -> None:
        if path.exists():
            return
        who = [self.seed, list(HOSPITALS).index(case.site), list(SUBTYPES).index(case.label), case.number]
        patient = draw_patient(np.random.default_rng([*who, 0]))
        rng = np.random.default_rng([*who, 1 + case.section])
        hospital = HOSPITALS[case.site]
        pixels = scan(draw_section(case.label, patient, rng), hospital, rng)
        partial = path.with_suffix(".partial")
        write_slide(partial, pixels, hospital.jpeg_quality)
        partial.replace(path)
