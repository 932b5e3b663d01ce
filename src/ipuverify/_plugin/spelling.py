"""pytest takes `--sdk-python` for `--ipuverify-sdk-python`, unless the project has its own."""

import itertools

import pytest

from ipuverify._plugin.options import PREFIX
from ipuverify._targets.options import SDK_OPTIONS

_SHORT = {f"--{name}" for name in SDK_OPTIONS}


def forget_values(arguments: list[str], paths: list[str]) -> None:
    """pytest does not know the short spellings yet, and has taken their values for test paths."""
    for option, value in itertools.pairwise(arguments):
        if option in _SHORT and value in paths:
            paths.remove(value)


def prefix_unclaimed(arguments: list[str], parser: pytest.Parser) -> None:
    """To be called once the project's conftest files have added their options."""
    if not any(word.partition("=")[0] in _SHORT for word in arguments):
        return
    _, unclaimed = parser.parse_known_and_unknown_args(arguments)
    for index, word in enumerate(arguments):
        if word in unclaimed and word.partition("=")[0] in _SHORT:
            arguments[index] = f"--{PREFIX}{word.removeprefix('--')}"
