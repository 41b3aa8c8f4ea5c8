"""One slide's tiling as a job: where its store lies, and the work if that is not there yet."""

import errno
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from dgpath.errors import InputError
from dgpath.executors.local import available_cores
from dgpath.files import digest, file_digest, remove_partials, safe_name
from dgpath.plugin.fingerprint import source_key
from dgpath.slides.options import TileOptions
from dgpath.slides.regions import find_regions
from dgpath.slides.store import FORMAT, PatchStore

# Raise it with any change in this package to which patches are kept, or to their pixels.
_METHOD_VERSION = 1
_MAX_THREADS = 16
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


@dataclass(frozen=True)
class SlideJob:
    """A slide to tile. ``mpp`` is µm per level-0 pixel where the user states it, and wins over the file's."""

    id: str
    path: Path
    mpp: float | None = None


@dataclass(frozen=True)
class TiledSlide:
    """How a slide's tiling ended. ``store`` is the file for `PatchStore`, if ``status`` is ``ok``."""

    id: str
    status: Literal["ok", "empty", "failed"]
    patches: int = 0
    reason: str = ""
    warnings: tuple[str, ...] = ()
    store: Path | None = None
    key: str = ""


@dataclass(frozen=True)
class Work:
    """All that decides a store's content."""

    slide: Path
    mpp: float | None
    regions: Path | None
    options: dict[str, Any]
    key: str
    store: Path

    def finished(self, slide_id: str) -> TiledSlide | None:
        with suppress(InputError):
            store = PatchStore(self.store)
            reason, warnings = store._header["reason"], tuple(store._header["warnings"])
            if len(store):
                return TiledSlide(slide_id, "ok", len(store), reason, warnings, self.store, self.key)
            return TiledSlide(slide_id, "empty", 0, reason, warnings, None, self.key)
        return None


class Planner:
    """Finds each slide's store under one set of options."""

    def __init__(self, options: TileOptions, folder: Path) -> None:
        if options.regions and not options.regions.exists():
            raise InputError(f"The regions {options.regions} do not exist. Check the path.")
        self._regions = options.regions
        self._options = options.options
        self._folder = Path(folder).resolve() / "stores"
        unused = {"regions"} | (set() if options.level is None else {"mpp", "tolerance", "upsample"})
        deciding = {name: value for name, value in self._options.items() if name not in unused}
        self._settings_key = digest([FORMAT, _METHOD_VERSION, deciding, source_key(options.sampler)])

    def plan(self, job: SlideJob) -> Work:
        """Raises `InputError` if the slide or its regions are not there."""
        slide = Path(job.path).resolve()
        mpp = None if job.mpp is None or math.isnan(job.mpp) else float(job.mpp)
        if mpp is not None and not 0 < mpp < math.inf:
            raise InputError(f"Its mpp is given as {mpp:g}. Give a positive number, or leave it empty.")
        try:
            status = slide.stat()
            regions = find_regions(self._regions, job.id, Path(job.path)).resolve() if self._regions else None
            drawn = file_digest(regions) if regions else None
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
        key = digest([str(slide), status.st_size, status.st_mtime_ns, mpp, drawn, self._settings_key])
        # Subfolders keep the search for a killed writer's leavings short, however many slides there are.
        store = self._folder / key[:2] / f"{safe_name(slide.stem)}-{key}.patches"
        # Not the resolved path: a slide of several files finds the others beside its link.
        return Work(Path(job.path).absolute(), mpp, regions, self._options, key, store)


def run(work: Work, sharers: int) -> str | None:
    """Tile on this job's share of the cores. Returns why the slide failed, if it did.

    Raises `InputError` only if the store cannot be written, which would stop every other slide too.
    """
    from dgpath.slides.extraction import extract  # Not at the top: reusing stores needs no OpenSlide.

    threads = min(math.ceil(available_cores() / sharers), _MAX_THREADS)
    try:
        work.store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(work.store.with_name(f".{work.key}.lock")):
            if work.finished("") is None:  # Another command may have done it while this one waited.
                remove_partials(work.store.parent, work.store.name)
                extract(work.slide, work.store, TileOptions(**work.options), work.mpp, work.regions, threads)
    except InputError as error:
        return str(error)
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        raise InputError(
            f"Cannot write patches to {work.store.parents[2]} ({error.strerror}). Make room or choose "
            "another folder, and run again: finished slides are kept."
        ) from error
    return None
