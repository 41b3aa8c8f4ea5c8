"""Listing and downloading open-access slides from the NCI Genomic Data Commons."""

import hashlib
import re
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import tenacity
from rich.filesize import decimal

from dgpath import InputError

_PAGE_SIZE = 200
_PAUSE_SECONDS = 2.0


class GdcFile(NamedTuple):
    id: str
    name: str
    size: int = 0
    md5: str = ""

    def under(self, folder: Path) -> Path:
        """Its place in gdc-client's layout."""
        if not all(re.fullmatch(r"\w[\w.-]*", part) for part in (self.id, self.name)):
            raise InputError(
                f"'{self.id}' and '{self.name}' are not a GDC file's id and name. Check the list."
            )
        return folder / self.id / self.name


class _BadCopyError(Exception):
    """What arrived is not what was listed."""


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 429)
    return isinstance(error, httpx.TransportError | _BadCopyError)


def _reason(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return str(error) or type(error).__name__


class Gdc:
    """The GDC's API at ``url``. A failure that may pass gets ``retries`` more tries, ever further apart."""

    def __init__(self, url: str, retries: int) -> None:
        self._client = httpx.Client(base_url=url, timeout=60, follow_redirects=True)
        self._stopped = threading.Event()
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_attempt(retries + 1) | tenacity.stop_when_event_set(self._stopped),
            wait=tenacity.wait_exponential(_PAUSE_SECONDS, max=60),
            sleep=tenacity.sleep_using_event(self._stopped),
            reraise=True,
        )

    def close(self) -> None:
        self._client.close()

    def diagnostic_slides(self, projects: Sequence[str]) -> list[GdcFile]:
        wanted = {
            "cases.project.project_id": list(projects),
            "data_type": ["Slide Image"],
            "experimental_strategy": ["Diagnostic Slide"],
        }
        tests = [{"op": "in", "content": {"field": field, "value": value}} for field, value in wanted.items()]
        query = {
            "filters": {"op": "and", "content": tests},
            "fields": "file_id,file_name,file_size,md5sum",
            "sort": "file_id:asc",  # Pages of an unsorted list may overlap.
            "size": _PAGE_SIZE,
        }
        files: dict[str, GdcFile] = {}
        try:
            while True:
                page = self._retrying(self._page, {**query, "from": len(files)})
                before, total = len(files), page["pagination"]["total"]
                for hit in page["hits"]:
                    file = GdcFile(hit["file_id"], hit["file_name"], int(hit["file_size"]), hit["md5sum"])
                    files[file.id] = file
                if len(files) >= total:
                    return list(files.values())
                if len(files) == before:
                    raise ValueError(f"it gave {before} of {total} files")
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot list the slides at {self._client.base_url} ({_reason(error)}). Check the network "
                "and try again, or work from files that you have with --existing or --sample-sheet."
            ) from error

    def download(
        self, files: Sequence[GdcFile], folder: Path, streams: int, say: Callable[[str], None]
    ) -> None:
        """Bring the files that ``folder`` lacks. A file gets its own name only once its MD5 is right."""
        wanted = [file for file in files if _size(file.under(folder)) != file.size]
        needed = sum(max(0, file.size - _size(_partial(file.under(folder)))) for file in wanted)
        say(f"To download: {len(wanted):,} of them, {decimal(needed)}.")
        folder.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"{folder} has {decimal(free)} free, not {decimal(needed)}. Choose another --out."
            )
        failures = []
        with ThreadPoolExecutor(streams) as pool:
            try:
                jobs = {pool.submit(self._retrying, self._bring, each, folder): each for each in wanted}
                for done, job in enumerate(as_completed(jobs), 1):
                    try:
                        job.result()
                        outcome = decimal(jobs[job].size)
                    except (httpx.HTTPError, _BadCopyError) as error:
                        outcome = f"failed: {_reason(error)}"
                        failures.append(f"{jobs[job].name} ({_reason(error)})")
                    say(f"[{done}/{len(wanted)}] {jobs[job].name}  {outcome}")
            finally:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)
        if failures:
            raise InputError(
                f"{len(failures)} of {len(wanted)} downloads failed, such as {failures[0]}. "
                "Run the same command again: it keeps what has arrived."
            )

    def _page(self, query: dict[str, Any]) -> dict[str, Any]:
        return self._client.post("files", json=query).raise_for_status().json()["data"]

    def _bring(self, file: GdcFile, folder: Path) -> None:
        path = file.under(folder)
        partial = _partial(path)
        path.parent.mkdir(exist_ok=True)
        partial.touch()
        if (have := _size(partial)) < file.size:
            headers = {"Accept-Encoding": "identity"} | (
                {"Range": f"bytes={have}-{file.size - 1}"} if have else {}
            )
            with self._client.stream("GET", f"data/{file.id}", headers=headers) as reply:
                reply.raise_for_status()
                with partial.open("ab" if reply.status_code == 206 else "wb") as out:
                    for block in reply.iter_bytes():
                        out.write(block)
                        if self._stopped.is_set() or out.tell() > file.size:
                            break
        if _size(partial) < file.size:
            raise _BadCopyError("it ended early")
        with partial.open("rb") as copy:
            md5 = hashlib.file_digest(copy, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 != file.md5.lower():
            partial.unlink()
            raise _BadCopyError("its MD5 is wrong")
        partial.replace(path)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
