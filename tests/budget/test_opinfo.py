"""PyTorch's own samples of its ops. benchmarks/opinfo.py takes more of them."""

import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(scope="module")
def sweep():
    return SimpleNamespace(**runpy.run_path(f"{Path(__file__).parents[2]}/benchmarks/opinfo.py"))


@pytest.mark.parametrize(
    ("dtype", "variant", "some"),
    [
        (torch.float32, "plain", slice(None)),
        (torch.float16, "rounded", slice(0, None, 3)),
        (torch.bfloat16, "gradient", slice(1, None, 3)),
        (torch.int64, "plain", slice(2, None, 3)),
    ],
    ids=["float32", "float16-rounded", "bfloat16-gradient", "int64"],
)
def test_an_op_passes_or_is_refused_and_raises_no_false_alarm(sweep, dtype, variant, some):
    ops = list(sweep.ops(dtype).items())[some]
    results = {name: sweep.results(op, dtype, 1, variant) for name, op in ops}
    found = [(name, result) for name, each in results.items() for result in each]
    assert [each for each in found if each[1].kind in (sweep.FALSE_ALARM, sweep.CRASH)] == []
    # Refusing everything would raise no false alarm either.
    assert Counter(result.kind for _, result in found)["pass"] > 2 / 3 * len(found)
