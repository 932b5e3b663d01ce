import pytest
from hypothesis import given
from torch_layers import FeedForward

from ipuverify import Case, Layer
from ipuverify.strategies import cases, meshes, multiples, sizes, widths

LAYER = Layer.from_module("feed_forward", FeedForward, graph="ipu_layers:build")


@pytest.mark.layer(LAYER)
@given(case=cases(meshes(), tokens=sizes(8), hidden=widths(), intermediate=multiples("shards")))
def test_any_shape(verify, case):
    verify(case)


@pytest.mark.layer(LAYER)
def test_production_shape(verify):
    verify(Case({"shards": 4, "tokens": 32, "hidden": 256, "intermediate": 1024}))
