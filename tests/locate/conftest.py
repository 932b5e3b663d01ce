import importlib.util
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from ipuverify import capture
from ipuverify._device import emulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "decoder"


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE / "torch_decoder.py"))["example"]


@pytest.fixture
def port(tmp_path):
    """Imports a copy of the popxl decoder with `old` replaced by `new`. `changed` is that line."""

    def load(old="", new=""):
        text = (EXAMPLE / "ipu_decoder.py").read_text()
        assert not old or text.count(old) == 1
        path = tmp_path / "ipu_decoder.py"
        path.write_text(text.replace(old, new) if old else text)
        emulator.activate()
        spec = importlib.util.spec_from_file_location("ipu_decoder", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.changed = f"{path}:{text[: text.index(old)].count(chr(10)) + 1}"
        return module

    return load


@pytest.fixture
def decoder(example, port):
    """Captures the decoder. `off` maps names of weights to what they are multiplied by."""

    def run(old="", new="", *, layers=1, off=None, padding=0, **options):
        model, tokens = example(layers=layers)
        module, factors = port(old, new), off or {}
        weights = {n: (w * factors.get(n, 1)).numpy() for n, w in model.state_dict().items()}
        with capture(**options) as captured:
            module.next_logits(model.sizes, weights, [*tokens.tolist(), *[0] * padding])
        return SimpleNamespace(
            captured=captured, call=(captured, model, tokens), model=model, changed=module.changed
        )

    return run


@pytest.fixture
def emulated():
    """Captures `build(popxl, *inputs)`, and sends what it returns to the host.

    Each input leads with its replicas. With `steps`, it leads with a run for each step before that.
    """

    def run(build, *inputs, steps=False):
        arrays = [each.numpy() if steps else each.numpy()[None] for each in inputs]
        replicas = arrays[0].shape[1]
        with capture() as captured:
            import popxl

            ir = popxl.Ir(replication=replicas)
            with ir.main_graph, popxl.in_sequence():
                feeds = [popxl.h2d_stream(x.shape[2:], popxl.dtype.as_dtype(x)) for x in arrays]
                results = build(popxl, *map(popxl.ops.host_load, feeds))
                for each in results if isinstance(results, list | tuple) else [results]:
                    popxl.ops.host_store(popxl.d2h_stream(each.shape, each.dtype), each)
            with popxl.Session(ir, "ipu_hw") as session:
                for step in zip(*arrays, strict=True):
                    given = (x if replicas > 1 else x[0, ...] for x in step)
                    session.run(dict(zip(feeds, given, strict=True)))
        return captured

    return run


@pytest.fixture
def line():
    """The text of the line that a fault names."""

    def text(fault):
        file, _, number = fault.source.rpartition(":")
        return Path(file).read_text().splitlines()[int(number) - 1]

    return text
