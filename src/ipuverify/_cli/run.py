"""Run the suites, from any folder.

Other arguments go to pytest, such as `-k gated_mlp` or `-n auto`. Paths among them are run in
place of the built-in suites.
"""

import argparse

from ipuverify._errors import Status
from ipuverify._options import (
    RUN_OPTIONS,
    SDK_OPTIONS,
    add_run_options,
    add_sdk_options,
    as_arguments,
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_sdk_options(parser)
    parser.set_defaults(pytest_arguments=[])


def main(args: argparse.Namespace) -> int:
    import pytest

    arguments = [
        "--ipuverify-suites",
        "--no-header",
        # pytest would rewrite the asserts of this package, which has been imported already.
        "-Wignore::pytest.PytestAssertRewriteWarning",
        *as_arguments(args, RUN_OPTIONS, prefix="ipuverify-"),
        *as_arguments(args, SDK_OPTIONS),
        *args.pytest_arguments,
    ]
    status = pytest.main(arguments)
    return Status.USAGE if status == pytest.ExitCode.USAGE_ERROR else status
