"""Verify every MLP and norm of a real checkpoint.

Runs a prompt through a Llama, Mistral or Qwen2 model, and compares each layer's graphs with the
reference on its real weights and activations.
"""

import argparse
from collections.abc import Callable
from typing import TypeVar

from ipuverify._plugin.options import add_run_options, add_sdk_options, whole_number
from ipuverify._targets import TARGETS

T = TypeVar("T")

PROMPT = (
    "A ferry leaves the harbour at 7:45 and crosses 18 km of open water. Explain, step by step, "
    "why adding the same numbers in a different order can change the last digit of their sum."
)
_PARTIALS = {"float": "float32", "half": "float16"}


def add_token_options(parser: argparse.ArgumentParser) -> None:
    """`prompt`, and `token_ids`, which is None unless it was given."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt", default=PROMPT, metavar="TEXT", help="what the model is run on")
    add(
        "--token-ids",
        type=_list_of(whole_number(0)),
        metavar="1,2,3",
        help="in place of a prompt; needs no tokenizer",
    )


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Separated by commas or spaces, and perhaps in brackets, as Python prints a list."""

    def parse_list(text: str) -> list[T]:
        words = text.strip().strip("[]").replace(",", " ").split()
        if not words:
            raise argparse.ArgumentTypeError("the list is empty")
        return [parse(word) for word in words]

    return parse_list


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
