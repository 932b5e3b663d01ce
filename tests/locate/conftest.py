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
