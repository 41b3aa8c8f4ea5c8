"""The cohort: who, where and which label. Every kind of input becomes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

ItemKind = Literal["slides", "patches", "features"]
LabelLevel = Literal["slide", "patch"]


@dataclass
class Cohort:
    """One row per item: a slide, a patch file, or a file of one slide's features.

    ``items`` has these columns, all text but the last, with ``""`` (or NaN) where unknown:

    - ``id``: unique; a slide's id, or a patch's path as the user gave it
    - ``path``: absolute
    - ``site``, ``label``: never empty, except in data to predict on
    - ``patient``, ``slide``: a slide's id is unique across sites, and is a slide or feature file's ``id``
    - ``mpp``: µm per pixel, where the user stated it

    An optional ``split`` column (``train``, ``validation`` or ``test``) replaces the random split.
    ``settings`` are the study settings that suit this data, as in a study file; the user's own come first.
    """

    name: str
    kind: ItemKind
    items: pd.DataFrame
    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sites(self) -> list[str]:
        return sorted(self.items["site"].unique())

    @property
    def classes(self) -> list[str]:
        return sorted(self.items["label"].unique())

    @property
    def label_level(self) -> LabelLevel:
        """Labels count as per slide when every slide is known and none mixes labels."""
        slides = self.items["slide"]
        if (slides == "").any() or self.items.groupby("slide")["label"].nunique().max() > 1:
            return "patch"
        return "slide"
