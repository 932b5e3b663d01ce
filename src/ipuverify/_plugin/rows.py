"""Which rows a test has: one for each layer, target, front end, dtype and partials type."""

import importlib.util
import re
from collections.abc import Iterator
from typing import Any

import pytest

from ipuverify._errors import UsageError, require_choice
from ipuverify._spec.case import Row, rows_of
from ipuverify._spec.layer import Layer, find_layer
from ipuverify._targets import SDK_TARGETS

_NEGATED = re.compile(r"\bnot\b\s*(\([^()]*\)|\w+)")


def selected_targets(config: pytest.Config) -> list[str]:
    """Rows for the SDK exist only when asked for. pytest's own `-m` then picks among them all."""
    wanted = re.findall(r"\w+", _NEGATED.sub("", config.option.markexpr))
    marked = [name for name in SDK_TARGETS if name in wanted]
    return list(dict.fromkeys([*(config.option.ipuverify_target or ["emulator"]), *marked]))


def rows_for(test: pytest.Item) -> list[Any]:
    marker = test.get_closest_marker("layer")
    layers = [_layer(given) for given in (marker.args if marker else ())]
    rows = [
        row
        for layer in layers
        for target in selected_targets(test.config)
        for row in rows_of(layer, target)
    ]
    for restriction in test.iter_markers("rows"):
        for name, kept in restriction.kwargs.items():
            require_choice("a key of rows()", name, ("frontend", "dtype", "partials", "target"))
            kept = [kept] if isinstance(kept, str) else kept
            rows = [row for row in rows if getattr(row, name) in kept]
    if not rows:
        return [pytest.param(None, id="no-row")]
    return [pytest.param(row, id=row.id, marks=list(_marks(row))) for row in rows]


def _layer(given: object) -> Layer:
    if isinstance(given, str):
        return find_layer(given, "ipuverify")
    if not isinstance(given, Layer):
        raise UsageError(f"layer() takes an ipuverify.Layer or a built-in's name, not {given!r}")
    return given


def _marks(row: Row) -> Iterator[pytest.MarkDecorator]:
    if row.target in SDK_TARGETS:
        yield getattr(pytest.mark, row.target)
    if row.frontend == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        yield pytest.mark.skip("needs the deepspeed extra")
