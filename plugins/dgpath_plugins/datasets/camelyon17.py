from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from dgpath import Cohort, Dataset, InputError, option, read_table

_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "center", "split")
_VALIDATION_CENTRE, _TEST_CENTRE = "1", "2"


class Camelyon17(Dataset):
    """Camelyon17-WILDS: 96 px lymph node patches from five hospitals (Bandi et al. 2018, Koh et al. 2021).

    Give `--data` the folder with `metadata.csv` and `patches/`. The sites are WILDS's centres, 0 to 4.
    """

    name = "camelyon17"

    split: Literal["sites", "official"] = option(
        "sites", "sites: hold out each centre in turn. official: validate on centre 1 and test on centre 2"
    )

    def recognises(self, path: Path) -> bool:
        return _metadata_in(path) is not None

    def load(self, folder: Path) -> Cohort:
        metadata = _metadata_in(folder)
        if metadata is None:
            raise InputError(
                "dgpath does not download Camelyon17-WILDS. Get it from https://wilds.stanford.edu/downloads "
                f"and give --data its folder, the one with metadata.csv, or unpack it into {folder}."
            )
        rows = _read_metadata(metadata)
        # A spreadsheet drops the zeros of patient 004 when it saves the file.
        patients = rows["patient"].map({text: text.zfill(3) for text in rows["patient"].unique()})
        slides = "patient_" + patients + "_node_" + rows["node"]
        ids = (
            "patches/"
            + slides
            + "/patch_"
            + slides
            + "_x_"
            + rows["x_coord"]
            + "_y_"
            + rows["y_coord"]
            + ".png"
        )
        items = pd.DataFrame(
            {
                "id": ids,
                "path": f"{metadata.parent.resolve()}/" + ids,
                "site": rows["center"],
                "label": rows["tumor"].map({"0": "normal", "1": "tumor"}),
                "patient": patients,
                "slide": slides.map({name: name for name in slides.unique()}),  # One string for each slide.
                "mpp": np.nan,
            }
        )
        cohort = Cohort(self.name, "patches", items.drop_duplicates("id"))
        if repeats := len(items) - len(cohort.items):
            cohort.warnings.append(f"Left out {repeats:,} duplicate rows of {metadata.name}.")
        if self.split == "official":
            # WILDS keeps a share of its training centres' patches back (split 1) to score seen hospitals.
            split = rows["split"].map(lambda text: "train" if text == "0" else "test")
            split = split.mask(rows["center"] == _VALIDATION_CENTRE, "validation")
            cohort.items = cohort.items.assign(split=split.mask(rows["center"] == _TEST_CENTRE, "test"))
            cohort.settings = {"holdout": [_TEST_CENTRE]}
        cohort.items = cohort.items.reset_index(drop=True)
        return cohort


def _metadata_in(folder: Path) -> Path | None:
    for place in (folder, folder / "camelyon17_v1.0"):
        if (place / "metadata.csv").is_file() and any(place.glob("patches/patient_*_node_*")):
            return place / "metadata.csv"
    return None


def _read_metadata(path: Path) -> pd.DataFrame:
    rows = read_table(path, _COLUMNS)
    for name in _COLUMNS:
        if name not in rows or rows.empty:
            raise InputError(f"{path} has no values of '{name}'. Use the metadata.csv that WILDS supplies.")
        for text in rows[name].unique():
            if not (text in ("0", "1") if name == "tumor" else text.isdecimal()):
                row = rows.index[rows[name] == text][0]
                raise InputError(
                    f"Row {row} of {path} has {name} '{text}'. Use the metadata.csv that WILDS supplies."
                )
    return rows
