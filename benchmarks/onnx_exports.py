"""How `ipuverify onnx --against` fares on torch's exports of small random transformers.

PopRT's converter is closed, so float16 files come from ONNX Runtime's converter and from exporting
`model.half()`. Counts the correct files that pass, and the faults whose node is named first.

    python benchmarks/onnx_exports.py [--faults N] [--seed N]
"""

import argparse
import contextlib
import copy
import io
import logging
import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from ipuverify._cli import main as ipuverify

SIZES = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "bert": lambda **more: transformers.BertModel(
        transformers.BertConfig(**SIZES, intermediate_size=128, **more)
    ),
    "llama": lambda **more: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=128, num_key_value_heads=2, **more)
    ),
    "gpt2": lambda **more: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **more)),
}


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]


class Bench:
    def __init__(self, folder, family, seed):
        self.folder, self.family, self.seed = folder, family, seed
        ids = np.random.default_rng(seed).integers(SIZES["vocab_size"], size=(2, 12))
        self.inputs = {"ids": ids, "mask": (np.arange(12) < [[12], [9]]).astype(np.int64)}
        np.savez(folder / "inputs.npz", **self.inputs)

    def export(self, dtype=torch.float32, attention="eager", **options):
        torch.manual_seed(self.seed)
        model = FAMILIES[self.family](attn_implementation=attention)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or a bias of zeros could not be 1% off
                parameter.data += 0.1 * torch.randn_like(parameter)
        options = {"dynamo": False, "opset_version": 11, **options}
        tensors, path = tuple(map(torch.from_numpy, self.inputs.values())), self.folder / "x.onnx"
        module = Hidden(model.to(dtype)).eval()
        torch.onnx.export(
            module, tensors, path, input_names=[*self.inputs], verbose=False, **options
        )
        return onnx.load(path)

    def verify(self, file, original, *options):
        """The exit status, and what was printed."""
        paths = [str(self.folder / name) for name in ("file.onnx", "original.onnx", "inputs.npz")]
        onnx.save(file, paths[0])
        onnx.save(original, paths[1])
        arguments = [paths[0], "--against", paths[1], "--inputs", paths[2], "--reports", "none"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = ipuverify(
                ["onnx", *arguments, "--out", tempfile.mkdtemp(dir=self.folder), *options]
            )
        return status, printed.getvalue()


def halved(model, kept=()):
    return convert_float_to_float16(copy.deepcopy(model), op_block_list=list(kept))


def correct_files(bench, plain, chance):
    later = bench.export(dynamo=True, opset_version=20)
    fused = bench.export(attention="sdpa", dynamo=True, opset_version=23)
    op_types = sorted({node.op_type for node in plain.graph.node} - {"Constant", "Cast"})
    kept = chance.sample(op_types, len(op_types) // 2)
    yield "float32, dynamo", plain, later
    yield "half export", bench.export(torch.float16), plain
    yield "half export, dynamo", bench.export(torch.float16), later
    yield "float16, opset 17", halved(plain), bench.export(opset_version=17)
    yield "float16, fused attention", halved(plain), fused
    yield "float16, half partials", halved(plain), later, "--partials", "half"
    yield f"float16 but for {kept}", halved(plain, kept), later


def with_a_weight_off(model, chance):
    """The model, and the name that the answer must have."""
    model = copy.deepcopy(model)
    floats = [
        each for each in model.graph.initializer if numpy_helper.to_array(each).dtype.kind == "f"
    ]
    weight = chance.choice(floats)
    array = numpy_helper.to_array(weight)
    weight.CopyFrom(
        numpy_helper.from_array((array * np.float32(1.01)).astype(array.dtype), weight.name)
    )
    return model, weight.name


def with_an_epsilon_changed(model, chance):
    """It becomes 1% of the variance of a new model's later layers, or more."""
    model = copy.deepcopy(model)
    makers = {name: node for node in model.graph.node for name in node.output}
    root = chance.choice([node for node in model.graph.node if node.op_type == "Sqrt"])
    addition = makers[root.input[0]]
    constant = makers[addition.input[1]].attribute[0].t
    constant.CopyFrom(
        numpy_helper.from_array(np.array(0.01, numpy_helper.to_array(constant).dtype))
    )
    return model, addition.name


def outcomes(bench, faults, chance):
    """The kind of each trial, whether it went as it should, and what to show if not."""
    plain = bench.export()
    for name, *arguments in correct_files(bench, plain, chance):
        status, text = bench.verify(*arguments)
        yield "correct files that pass", status == 0, f"{name}\n{text}"
    original = bench.export(opset_version=17)
    for dtype, file in (("float32", plain), ("float16", halved(plain))):
        for change in [with_a_weight_off] * faults + [with_an_epsilon_changed]:
            changed, culprit = change(file, chance)
            status, text = bench.verify(changed, original)
            first = text.partition("first wrong node: ")[2].partition("\n")[0]
            kind = f"{dtype} {change.__name__.replace('_', ' ')}, named first"
            yield kind, status == 1 and repr(culprit) in first, f"{culprit}\n{text}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=3, help="weights for each model and dtype")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tried, right, chance = Counter(), Counter(), random.Random(args.seed)
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), family, args.seed)
            for kind, went_right, text in outcomes(bench, args.faults, chance):
                tried[kind] += 1
                right[kind] += went_right
                if not went_right:
                    print(f"{family}: {text}", flush=True)
    for kind, count in tried.items():
        print(f"{right[kind]} of {count}: {kind}")


if __name__ == "__main__":
    main()
