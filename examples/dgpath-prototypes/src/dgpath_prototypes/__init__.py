"""Plugins are registered by reference, so that commands which do not use them never import torch."""

from dgpath import Register, hookimpl


@hookimpl
def register_algorithms(register: Register) -> None:
    register("dgpath_prototypes.algorithm:Prototypes", "prototypes")


@hookimpl
def register_transforms(register: Register) -> None:
    register("dgpath_prototypes.transform:Defocus", "defocus")
