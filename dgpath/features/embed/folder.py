"""The output folder: one encoder's features, and the tables that list them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout

from dgpath.executors.full_disk import FullDiskError, writing_to
from dgpath.features.embed.feature_file import Header, read_features, read_header, write_features
from dgpath.messages import InputError
from dgpath.plugin.base import fields_of
from dgpath.plugin.registry import registry
from dgpath.slides.jobs import Planner, SlideJob, TiledSlide
from dgpath.slides.options import TileOptions
from dgpath.slides.store.patches import PatchStore
from dgpath.spreadsheet import write_csv
from dgpath.storage import OutputFolder, digest, make_folder, read_versioned_json, safe_name, write_json

FORMAT = 1
RECORD, MANIFEST, STATUS = "embed.json", "manifest.csv", "slides.csv"


@dataclass(frozen=True, kw_only=True)
class EmbeddedSlide(TiledSlide):
    """How a slide's embedding ended. ``features`` is its ``.h5`` file, if ``status`` is ``ok``.

    Its patches are not kept, so that it has no ``store``.
    """

    features: Path | None = None
    mpp: float | None = None


class FeatureFolder:
    """``settings`` hold all that decides the features, and ``unit`` is that of the files' coordinates."""

    def __init__(self, out: OutputFolder, settings: dict[str, Any], unit: str) -> None:
        self.path, self._settings, self._unit = out.path, settings, unit
        self._out = out

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, unless another command does, or its features were made with other settings."""
        try:
            lock = FileLock(make_folder(self.path) / ".dgpath-embed.lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"Another dgpath embed is writing to {self.path}. Wait for it, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error.strerror}). Choose another --out."
            ) from error
        with lock, writing_to(self.path):
            self._out.remove_stages()
            if any(self.path.glob("*.h5")):
                self._check_settings()
            else:
                with self._out.writing(RECORD) as record:
                    write_json(record, {"format": FORMAT, "settings": self._settings})
            yield

    def header(self, slide: TiledSlide, store: PatchStore, weights_checksum: str) -> Header:
        """For the features of a slide that has just been tiled into ``store``."""
        return Header(
            slide=slide.id,
            key=digest([slide.key, self._settings]),
            encoder=self._settings["encoder"],
            weights_checksum=weights_checksum,
            coords=store.coords,
            unit=self._unit,
            patch_size=store.patch_size,
            patch_size_level0=store.patch_size_level0,
            mpp=store.mpp,
            bounds=store.bounds,
            warnings=slide.warnings,
        )

    def finished(self, slide: SlideJob, planner: Planner) -> EmbeddedSlide | None:
        """The slide's result, if its file is unchanged and was made from this slide with these settings."""
        path = self._file_of(slide.id)
        header = read_header(path, is_unchanged=self._out.is_unchanged(path.name))
        if header is None or header.slide != slide.id:
            return None
        try:
            work = planner.plan(slide) if slide.path.exists() else None
        except InputError as error:
            return EmbeddedSlide(slide.id, "failed", reason=str(error))
        if work and not (header.key == digest([work.key, self._settings]) and work.has_resolution_of(header)):
            return None
        if header.unit != self._unit:
            return self.write(header._replace(unit=self._unit), read_features(path))
        # Slides are often deleted once embedded, to make room for the next ones.
        return self._result(header, () if work else ("The slide is gone. Its features are kept.",))

    def write(self, header: Header, chunks: Iterable[np.ndarray]) -> EmbeddedSlide:
        """Store a slide's features. Only a full disk raises, as it would fail the other slides too."""
        try:
            with writing_to(self.path), self._out.writing(self._file_of(header.slide).name) as path:
                write_features(path, header, chunks)
                self._out.remove(_clam_name(path))  # It is a copy of the features that these replace.
        except FullDiskError:
            raise
        except InputError as error:
            return EmbeddedSlide(header.slide, "failed", reason=str(error))
        return self._result(header)

    def write_for_clam(self, results: Sequence[EmbeddedSlide]) -> None:
        """Write each slide's features again as the bare tensor from which CLAM trains."""
        for features in (each.features for each in results if each.features):
            if not self._out.is_unchanged(name := _clam_name(features)):
                with self._out.writing(name) as path, path.open("wb") as file:
                    torch.save(torch.from_numpy(np.concatenate(list(read_features(features)))), file)

    def write_tables(self, results: Sequence[EmbeddedSlide], facts: pd.DataFrame) -> None:
        """Write the status of every slide, and the manifest of those that have features."""
        status = [(x.id, x.status, x.patches, x.reason, " ".join(x.warnings), x.mpp) for x in results]
        files = [(each.features and each.features.name, each.id) for each in results]
        manifest = pd.DataFrame(files, columns=["path", "slide"]).join(facts).dropna(subset="path")
        with self._out.staged() as stage:
            columns = ["slide", "status", "patches", "reason", "warnings", "mpp"]
            write_csv(pd.DataFrame(status, columns=columns), stage / STATUS)
            write_csv(manifest, stage / MANIFEST)

    def _check_settings(self) -> None:
        if not (self.path / RECORD).exists():
            raise InputError(
                f"{self.path} holds features, and no {RECORD} of dgpath's. Choose another --out."
            )
        stored = read_versioned_json(self.path / RECORD, FORMAT).get("settings")
        owners = {
            "tile": TileOptions,
            "backbone": registry().get("backbone", self._settings["backbone"]["name"]),
        }
        # An option that was added since is left out while it has its default, so that the files' keys hold.
        for section, owner in owners.items():
            if isinstance(stored, dict) and isinstance(stored.get(section), dict):
                for key, field in fields_of(owner).items():
                    if (
                        key not in stored[section]
                        and self._settings[section].get(key) == field.option.default
                    ):
                        self._settings[section].pop(key, None)
        if changed := _differences(stored, self._settings, "settings"):
            raise InputError(
                f"{self.path} holds features that were made otherwise: {changed[0]}. Choose another --out, "
                f"or give the settings in its {RECORD}."
            )

    def _file_of(self, slide_id: str) -> Path:
        return self.path / f"{safe_name(slide_id)}.h5"

    def _result(self, header: Header, notes: tuple[str, ...] = ()) -> EmbeddedSlide:
        slide, count, warnings = header.slide, len(header.coords), header.warnings + notes
        return EmbeddedSlide(slide, "ok", count, "", warnings, features=self._file_of(slide), mpp=header.mpp)


def _clam_name(features: Path) -> str:
    return f"pt_files/{features.stem}.pt"


def _differences(old: Any, new: Any, name: str) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for key in new for each in _differences(old.get(key), new[key], key)]
    return [] if old == new else [f"{name} was {old}, and is now {new}"]
