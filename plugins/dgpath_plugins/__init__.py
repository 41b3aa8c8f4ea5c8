"""The built-in plugins. They register as a stranger's do, by reference, and are imported on first use."""

from importlib import import_module

from dgpath import Register, hookimpl


def _register_all(register: Register, folder: str) -> None:
    package = import_module(f"{__name__}.{folder}")
    for name, reference in package.PLUGINS.items():
        register(f"{package.__name__}.{reference}", name)


@hookimpl
def register_algorithms(register: Register) -> None:
    _register_all(register, "algorithms")


@hookimpl
def register_backbones(register: Register) -> None:
    _register_all(register, "backbones")


@hookimpl
def register_samplers(register: Register) -> None:
    _register_all(register, "samplers")


@hookimpl
def register_alignment_losses(register: Register) -> None:
    _register_all(register, "alignment")


@hookimpl
def register_metric_losses(register: Register) -> None:
    _register_all(register, "metric")


@hookimpl
def register_transforms(register: Register) -> None:
    _register_all(register, "transforms")


@hookimpl
def register_aggregators(register: Register) -> None:
    _register_all(register, "aggregators")


@hookimpl
def register_datasets(register: Register) -> None:
    _register_all(register, "datasets")


@hookimpl
def register_protocols(register: Register) -> None:
    _register_all(register, "protocols")


@hookimpl
def register_adapters(register: Register) -> None:
    _register_all(register, "adapters")
