"""Constructor arguments of a timm model, from text and JSON."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import timm.layers
from torch import nn

from dgpath import InputError

_NAMESPACES = {"timm.layers": timm.layers, "torch.nn": nn}
_DOTTED_NAME = re.compile(r"([A-Za-z_]\w*\.)+[A-Za-z_]\w*")
_PYTHON_WORDS = {"true": True, "false": False, "none": None}
_LOADER_ARGUMENTS = {
    "cache_dir",
    "checkpoint_path",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "pretrained_filter_fn",
    "pretrained_strict",
    "pruned",
}


def read_value(value: Any) -> Any:
    """Text from the command line as the JSON value that it spells, if it spells one."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return _PYTHON_WORDS.get(value.lower(), value)


def as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """JSON arguments as timm takes them, with layer classes in place of their names."""
    if loaders := sorted(arguments.keys() & _LOADER_ARGUMENTS):
        raise InputError(
            f"timm.arguments.{loaders[0]} is refused: these arguments shape the network, and load no files. "
            "Give weights by --weights FILE, or a model's folder by --backbone timm:FOLDER."
        )
    if arguments.get("features_only") or arguments.get("in_chans", 3) != 3:
        raise InputError("A backbone turns RGB patches into vectors: leave out features_only and in_chans.")
    return {
        key: _layer(key, value) if isinstance(value, str) and _DOTTED_NAME.fullmatch(value) else value
        for key, value in arguments.items()
    }


def _layer(key: str, dotted_name: str) -> Callable[..., nn.Module]:
    namespace, _, name = dotted_name.rpartition(".")
    layer: Any = getattr(_NAMESPACES[namespace], name, None) if namespace in _NAMESPACES else None
    made = getattr(layer, "func", layer)  # SwiGLUPacked is a functools.partial of a class.
    if not (isinstance(made, type) and issubclass(made, nn.Module)):
        raise InputError(
            f"timm.arguments.{key} cannot be '{dotted_name}'. Name a layer class of timm.layers or torch.nn, "
            "such as timm.layers.SwiGLUPacked or torch.nn.SiLU."
        )
    return layer
