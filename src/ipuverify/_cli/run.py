"""Run the suites, from any folder.

Other arguments go to pytest, such as `-k gated_mlp` or `-n auto`. Paths among them are run in
place of the built-in suites.
"""

import argparse

from ipuverify._errors import Status
from ipuverify._options import RUN_OPTIONS, add_run_options


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    parser.set_defaults(pytest_arguments=[])


def main(args: argparse.Namespace) -> int:
    import pytest

    arguments = ["--ipuverify-suites", "--no-header", *args.pytest_arguments]
    for name in RUN_OPTIONS:
        given = getattr(args, f"ipuverify_{name.replace('-', '_')}")
        values = given if isinstance(given, list) else [given]
        arguments += [f"--ipuverify-{name}={value}" for value in values if value is not None]
    status = pytest.main(arguments)
    return Status.USAGE if status == pytest.ExitCode.USAGE_ERROR else status
