"""The built-in layers: for each, the reference, the operands, the graphs and the stages."""

import importlib
import pkgutil

from ipuverify._spec.layer import BUILT_IN, Layer, defined_layer


def load_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


def find_layer(name: str, source: str) -> Layer:
    """The layer that a mark, a record or a failure file names."""
    if source == BUILT_IN:
        load_all()
    return defined_layer(name, source)
