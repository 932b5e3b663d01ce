import pytest

from ipuverify import Case, UsageError
from ipuverify._budget import Limits
from ipuverify._engine.check import Check
from ipuverify._layers.mlp import GATED_MLP
from ipuverify._spec import free_memory
from ipuverify._spec.case import Row
from ipuverify._targets import open_target


def mlp(**sizes):
    row = Row(GATED_MLP, "torch", "float16", target="torch")
    return Check(row, Case({"shards": 1, **sizes}), open_target("torch"), Limits())


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "hidden": 10**6, "intermediate": 10**6},
        # Small operands, whose product is huge.
        {"tokens": 10**6, "hidden": 1, "intermediate": 10**6},
    ],
)
def test_a_case_too_large_is_refused_with_its_estimate(sizes):
    with pytest.raises(UsageError, match=r"gated_mlp.* needs about [\d,.]+ GB of memory, and .*"):
        mlp(**sizes).run()


def test_a_case_is_refused_only_when_it_does_not_fit(monkeypatch):
    sizes = {"tokens": 2, "hidden": 8, "intermediate": 5000}
    needed = mlp(**sizes).memory()
    monkeypatch.setattr(free_memory, "_free", lambda: needed)
    assert mlp(**sizes).run().status == "pass"
    monkeypatch.setattr(free_memory, "_free", lambda: needed - 1)
    with pytest.raises(UsageError):
        mlp(**sizes).run()


def test_a_limit_on_address_space_counts(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda which: (1, 1))
    with pytest.raises(UsageError, match="GB of memory"):
        free_memory.require_memory(1e6, "a case")
