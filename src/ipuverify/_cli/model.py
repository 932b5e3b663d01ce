"""Verify every MLP and norm of a real checkpoint.

Runs a prompt through a Llama, Mistral or Qwen2 model, and compares each layer's graphs with the
reference on its real weights and activations.
"""

import argparse

from ipuverify._plugin.options import add_run_options, add_sdk_options, whole_number
from ipuverify._targets import TARGETS

PROMPT = (
    "A ferry leaves the harbour at 7:45 and crosses 18 km of open water. Explain, step by step, "
    "why adding the same numbers in a different order can change the last digit of their sum."
)
_PARTIALS = {"float": "float32", "half": "float16"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME_OR_DIR", help="a name on the Hugging Face hub, or a folder")
    add("--dtype", default="float16", choices=["float32", "float16", "bfloat16"])
    add("--shards", type=whole_number(1), default=1, metavar="N", help="tensor-parallel replicas")
    add(
        "--partials",
        default="float32",
        type=lambda name: _PARTIALS.get(name, name),
        choices=list(_PARTIALS.values()),
        help="what matmuls accumulate in; `float` and `half` are accepted too",
    )
    add("--target", default="emulator", choices=TARGETS)
    add("--frontend", choices=["popxl", "poprt"], help="default: popxl")
    add("--prompt", default=PROMPT, metavar="TEXT")
    add_run_options(add, "seed", "out", "tolerances", "reports")
    add_sdk_options(parser)


def main(args: argparse.Namespace) -> int:
    from ipuverify._jobs.model.verifying import verify_model

    return verify_model(args)
