"""What the commands that apply a model start from: the model, the user's settings and the input's files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rich.console import Console

from dgpath.console import make_console
from dgpath.data.table_options import TableOptions
from dgpath.errors import InputError, unknown_name
from dgpath.files import default_cache
from dgpath.plugin.base import fields_of
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Tree, merge
from dgpath.training.model import Model, load_model

Plugins = str | Path | type | Sequence[str | Path | type]

_SECTION_OF = dict.fromkeys(("mpp", "level", "max_patches", "regions"), "tile")
_SECTION_OF |= dict.fromkeys(fields_of(TableOptions), "table")


@dataclass(frozen=True)
class Request:
    """``user`` is the tree of the user's settings and flags."""

    model: Model
    user: Tree
    cache: Path
    workers: int | None
    console: Console

    @classmethod
    def of(
        cls,
        model: str | Path | Model,
        settings: Mapping[str, Any] | None,
        plugins: Plugins,
        device: str,
        workers: int | None,
        cache: str | Path | None,
        quiet: bool,
        flags: Mapping[str, Any],
    ) -> Self:
        for name in flags.keys() - _SECTION_OF.keys():
            raise unknown_name("option", name, _SECTION_OF)
        for plugin in [plugins] if isinstance(plugins, str | Path | type) else plugins:
            registry().add(plugin if isinstance(plugin, type) else Path(plugin))
        given = {f"{_SECTION_OF[name]}.{name}": value for name, value in flags.items() if value is not None}
        return cls(
            model if isinstance(model, Model) else _load(model, device),
            merge(settings or {}, given),
            Path(cache or default_cache()),
            workers,
            make_console(quiet=quiet),
        )

    @property
    def footnote(self) -> str:
        synthetic = " The model was trained on synthetic data." if self.model.card.synthetic else ""
        return f"For research, not for diagnosis.{synthetic}"


def _load(path: str | Path, device: str) -> Model:
    if device not in (devices := ("auto", "cpu", "cuda")):
        raise unknown_name("device", device, devices)
    try:
        return load_model(Path(path).expanduser(), device=device)
    except InputError as error:
        if not str(error).startswith(tuple(f"Unknown {kind} " for kind in KINDS)):
            raise
        raise InputError(
            f"The model needs a plugin that is not here: install it, or give its file with --plugin. {error}"
        ) from error
