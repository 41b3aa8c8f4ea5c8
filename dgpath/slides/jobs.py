"""One slide's tiling as a job: where its store lies, and the work if that is not there yet."""

import errno
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from filelock import FileLock

from dgpath.executors.full_disk import FullDiskError, writing_to
from dgpath.executors.local import available_cores
from dgpath.messages import InputError
from dgpath.plugin.fingerprint import source_key
from dgpath.slides.options import TileOptions
from dgpath.slides.read.files import content_key, resolutions_outside_key, slide_files
from dgpath.slides.store.patches import FORMAT, PatchStore
from dgpath.slides.tissue.regions import find_regions
from dgpath.storage import OutputFolder, digest, file_digest, remove_partials

# Raise it with a change to every slide's patches. All slides are then tiled and embedded again.
_METHOD_VERSION = 2
_MAX_THREADS = 16
_CANNOT_WRITE = (errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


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


class _Cut(Protocol):
    """Patches that were cut earlier, as a store or a feature file describes them."""

    @property
    def mpp(self) -> float | None: ...
    @property
    def patch_size(self) -> int: ...
    @property
    def patch_size_level0(self) -> int: ...


@dataclass(frozen=True)
class Work:
    """All that decides a store's content, which ``key`` sums up.

    ``resolutions`` are those that decide it too, but that the key of a large file may not have sampled.
    """

    slide: Path
    mpp: float | None
    regions: Path | None
    options: dict[str, Any]
    key: str
    store: Path
    content_note: Path
    resolutions: tuple[float, ...]

    def has_resolution_of(self, cut: _Cut) -> bool:
        """False if the slide's resolution has been corrected since. The margin is one level-0 pixel."""
        side = (cut.mpp or 0) * cut.patch_size
        return not self.resolutions or any(
            abs(side - mpp * cut.patch_size_level0) <= mpp for mpp in self.resolutions
        )

    def finished(self, slide_id: str) -> TiledSlide | None:
        """None unless the store is there and whole. It is read through, unless `remember` saw it as it is."""
        with suppress(InputError, OSError):
            store = PatchStore(self.store)
            if store.key != self.key:  # Another slide's store was copied over it.
                return None
            if not self._whole_note().exists():
                store.verify()
            if len(store):
                return TiledSlide(slide_id, "ok", len(store), "", store.warnings, self.store, self.key)
            return TiledSlide(slide_id, "empty", 0, store.reason, store.warnings, None, self.key)
        return None

    def remember(self) -> None:
        """Call it when the store is known to be whole. Later commands then read neither it nor the slide."""
        with suppress(OSError):  # Notes only save time.
            for note in (self.content_note, self._whole_note()):
                note.mkdir(parents=True, exist_ok=True)

    def _whole_note(self) -> Path:
        return _notes_on([self.store], self.store.parents[1])


def _notes_on(files: list[Path], stores: Path) -> Path:
    """The folder for what was learnt by reading ``files``. A note is only a name, so it cannot be cut short.

    Any write to the files leads to another folder, even one that puts their modification time back.
    """
    states = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)]
    return stores / ".seen" / digest([files, states])


def _describe(files: list[Path]) -> str:
    """The name of a slide's note."""
    return f"{content_key(files)}_{'_'.join(map(str, resolutions_outside_key(files[0])))}"


def _unsampled_difference(work: Work) -> object:
    """What tells this slide from the one in its store, if they differ in bytes that the key did not sample.

    One may be a copy with corrupt tiles, or have had its resolution corrected.
    """
    with suppress(InputError):
        store, modified = PatchStore(work.store), work.slide.stat().st_mtime_ns
        if store.key == work.key and not work.has_resolution_of(store):
            return work.resolutions
        if store.damaged_copy not in (None, modified):
            return modified
    return None


class Planner:
    """Finds each slide's store under one set of options. It writes nothing."""

    def __init__(self, options: TileOptions, folder: Path) -> None:
        if options.regions and not options.regions.exists():
            raise InputError(f"The regions {options.regions} do not exist. Check the path.")
        self._regions = options.regions
        self._options = options.options
        self._folder = Path(folder).resolve() / "stores"
        unused = {"regions"} | (set() if options.level is None else {"mpp", "tolerance", "upsample"})
        unused |= {name for name in ("icc", "scene") if not self._options[name]}
        deciding = {name: value for name, value in self._options.items() if name not in unused}
        self._settings_key = digest([FORMAT, _METHOD_VERSION, deciding, source_key(options.sampler)])

    def plan(self, job: SlideJob) -> Work:
        """Raises `InputError` if the slide, a file of it or its regions are not there."""
        # Not the resolved path: a slide of several files finds the others beside its link.
        slide = Path(job.path).absolute()
        mpp = None if job.mpp is None or math.isnan(job.mpp) else float(job.mpp)
        if mpp is not None and not 0 < mpp < math.inf:
            raise InputError(f"Its mpp is given as {mpp:g}. Give a positive number, or leave it empty.")
        try:
            files = slide_files(slide)
            notes = _notes_on(files, self._folder)
            note = next(notes.glob("[0-9a-f]*_*"), None) or notes / _describe(files)
            regions = find_regions(self._regions, job.id, slide).resolve() if self._regions else None
            drawn = file_digest(regions) if regions else None
            content, *stated = note.name.split("_")
            key = digest([content, mpp, drawn, self._settings_key])
            resolutions = () if mpp else tuple(map(float, filter(None, stated)))
            work = Work(slide, mpp, regions, self._options, key, self._store(key), note, resolutions)
            while (difference := _unsampled_difference(work)) is not None:
                key = digest([key, difference])
                work = replace(work, key=key, store=self._store(key))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
        return work

    def _store(self, key: str) -> Path:
        # Subfolders keep the search for half-written stores short, however many slides there are.
        return self._folder / key[:2] / f"{key}.patches"


def run(work: Work, sharers: int) -> str | None:
    """Tile on this job's share of the cores. Returns why the slide failed, if it did.

    Raises only if the store cannot be written, which would stop every other slide too: `FullDiskError`, or
    another `InputError`.
    """
    from dgpath.slides.store.extraction import extract  # Not at the top: reusing stores needs no OpenSlide.

    threads = min(math.ceil(available_cores() / sharers), _MAX_THREADS)
    try:
        with writing_to(work.store):
            work.store.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(work.store.with_name(f".{work.key}.lock")):
                if work.finished("") is None:  # Another command may have done it while this one waited.
                    remove_partials(work.store.parent, work.store.name)
                    out = OutputFolder(work.store.parents[2], "tile")
                    out.move_to_history(work.store.relative_to(out.path).as_posix())  # Something changed it.
                    options = TileOptions(**work.options)
                    extract(work.slide, work.store, options, work.mpp, work.regions, threads, work.key)
                work.remember()
    except FullDiskError:
        raise
    except InputError as error:
        return str(error)
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        raise InputError(
            f"Cannot write patches to {work.store.parents[2]} ({error.strerror}). Choose another folder, or "
            "mend this one and run again: finished slides are kept."
        ) from error
    return None
