"""The suites and the tests need no set-up of their own: the ipuverify plugin does it all."""

from pathlib import Path

import pytest


def pytest_ignore_collect(collection_path, config):
    """With no path given, only the suites run.

    `testpaths` says so too, but pytest loses that file when an option's value, such as
    `--sdk-python /usr/bin/python3`, is an existing path elsewhere.
    """
    unasked = config.args_source == pytest.Config.ArgsSource.INVOCATION_DIR
    in_root = collection_path.parent == Path(__file__).parent
    return (unasked and in_root and collection_path.name != "suites") or None
