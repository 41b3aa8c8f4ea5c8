"""Which plugins there are, where each comes from, and which are broken."""

import functools
import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from dgpath.messages import InputError, unknown_name
from dgpath.plugin import hookspecs
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.imports import source_files
from dgpath.storage import digest, file_digest


@dataclass(frozen=True)
class Entry:
    target: type | str
    origin: str
    installed: bool


class Registry:
    """Installed plugins, plus those from files and classes that the user hands over.

    ``loaded`` has the checksums that each plugin file, and the user's modules behind it, had when loaded.
    """

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        self.broken: dict[str, str] = {}
        self.extras: list[Path | type] = []
        self.loaded: dict[Path, dict[Path, str]] = {}
        self._manager = pluggy.PluginManager("dgpath")
        self._manager.add_hookspecs(hookspecs)

    def load_installed(self) -> None:
        points = importlib.metadata.entry_points(group="dgpath")
        packages = {point: point.dist.name if point.dist else point.name for point in points}
        # Our own come first, so that no package can take a built-in's name.
        for point in sorted(points, key=lambda point: (packages[point] != "dgpath", packages[point])):
            origin = f"{packages[point]} {point.dist.version}" if point.dist else point.name
            try:
                self._call_hooks(point.load(), origin, installed=True)
            except (Exception, SystemExit) as error:
                self.broken[origin] = f"{type(error).__name__}: {error}"

    def add(self, extra: Path | type) -> None:
        """Add a plugin class, or every named plugin class that a Python file defines."""
        if isinstance(extra, type):
            kind, name = getattr(extra, "kind", ""), vars(extra).get("name")
            if not (kind and name):
                raise InputError(f"{extra.__name__} must derive from a dgpath plugin class and set `name`.")
            known = self.entries[kind].get(name)
            if known and known.installed and self.get(kind, name) is extra:
                return
            self._register(kind, f"class {extra.__qualname__}", False, extra)
        else:
            extra = extra.resolve()
            self._add_file(extra)
        self.extras = [*(each for each in self.extras if each != extra), extra]

    @contextmanager
    def including(self, *extras: Path | type) -> Iterator[None]:
        """`add` for the length of a block. What is added inside it is forgotten too."""
        before = {kind: dict(entries) for kind, entries in self.entries.items()}, self.extras
        try:
            for extra in extras:
                self.add(extra)
            yield
        finally:
            self.entries, self.extras = before

    def find(self, name: str) -> list[tuple[str, str]]:
        """The kind and name of each plugin that ``NAME`` or ``kind:NAME`` stands for."""
        kind, _, name = name.rpartition(":")
        if kind and kind not in KINDS:
            raise unknown_name("kind of plugin", kind, KINDS)
        kinds = [kind] if kind else list(KINDS)
        found = [(each, name) for each in kinds if name in self.entries[each]]
        if not found:
            raise self._unknown(
                kind or "plugin", name, {known for each in kinds for known in self.entries[each]}
            )
        return found

    def names(self, kind: str) -> list[str]:
        return sorted(self.entries[kind])

    def offered(self, kind: str) -> list[str]:
        """The `names` to choose from. A retired algorithm is only there so that its stored models open."""
        retired = set()
        for name in self.entries[kind] if kind == "algorithm" else ():
            with suppress(InputError):
                if self.get(kind, name).retired:
                    retired.add(name)
        return [name for name in self.names(kind) if name not in retired]

    def entry(self, kind: str, name: str) -> Entry:
        if name not in self.entries[kind]:
            raise self._unknown(kind, name, self.offered(kind))
        return self.entries[kind][name]

    def get(self, kind: str, name: str) -> Any:
        """The plugin's class, imported now if it was registered by reference."""
        entry = self.entry(kind, name)
        try:
            cls = pkgutil.resolve_name(entry.target) if isinstance(entry.target, str) else entry.target
            if getattr(cls, "kind", None) != kind or getattr(cls, "name", None) != name:
                raise TypeError(f"it must derive from dgpath's {kind} class and set name = {name!r}")
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The {kind} '{name}' from {entry.origin} is broken ({type(error).__name__}: {error}). "
                "Mend or uninstall it."
            ) from error
        return cls

    def _unknown(self, what: str, name: str, known: Iterable[str]) -> InputError:
        unloaded = "".join(f" The package {who} failed to load ({why})." for who, why in self.broken.items())
        return InputError(f"{unknown_name(what, name, known)}{unloaded}")

    def _add_file(self, path: Path) -> None:
        self._forget_if_edited(path)
        module = _import_file(path)
        self.loaded[path] = {file: file_digest(file) for file in source_files(module.__name__).values()}
        self._call_hooks(module, str(path), installed=False)
        for value in vars(module).values():
            is_own = isinstance(value, type) and value.__module__ == module.__name__
            if is_own and hasattr(value, "kind") and vars(value).get("name"):
                self._register(value.kind, str(path), False, value)
        if not any(entry.origin == str(path) for kind in self.entries.values() for entry in kind.values()):
            raise InputError(
                f'{path} defines no plugin. Derive a class from one of dgpath\'s and set name = "...".'
            )

    def _forget_if_edited(self, path: Path) -> None:
        """Python imports a module once, so a notebook would go on with the old code of an edited helper."""
        helpers = {file: key for file, key in self.loaded.get(path, {}).items() if file != path}
        if any(not file.is_file() or file_digest(file) != key for file, key in helpers.items()):
            for name, module in list(sys.modules.items()):
                if (file := getattr(module, "__dict__", {}).get("__file__")) and Path(file) in helpers:
                    del sys.modules[name]
                    Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)

    def _call_hooks(self, module: object, origin: str, installed: bool) -> None:
        # One module at a time, so that each plugin's origin is known and one failure stays alone.
        self._manager.register(module)
        try:
            self._manager.check_pending()
            for kind, plural in KINDS.items():
                register = functools.partial(self._register, kind, origin, installed)
                getattr(self._manager.hook, f"register_{plural}")(register=register)
        finally:
            self._manager.unregister(module)

    def _register(
        self, kind: str, origin: str, installed: bool, plugin: type | str, name: str | None = None
    ) -> None:
        name = name or getattr(plugin, "name", "")
        if not re.fullmatch(r"[A-Za-z][\w-]*", name or ""):
            raise InputError(
                f"{plugin} needs a name of letters, digits, '_' and '-' that starts with a letter."
            )
        assert name is not None
        taken = self.entries[kind].get(name)
        if taken and taken.installed:
            raise InputError(
                f"The {kind} name '{name}' is taken by {taken.origin}. Rename the one in {origin}. If it is "
                "the same plugin, leave out --plugin and edit the installed one."
            )
        self.entries[kind][name] = Entry(plugin, origin, installed)


def _import_file(path: Path) -> ModuleType:
    name = f"dgpath_file_{digest(str(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise InputError(f"The plugin {path} is not a Python file. Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From source: cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(
            f"The plugin {path} fails to import{where} ({type(error).__name__}: {error})."
        ) from error
    return module


@functools.cache
def registry() -> Registry:
    """This process's registry."""
    found = Registry()
    found.load_installed()
    return found
