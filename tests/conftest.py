import os

import pytest


@pytest.fixture
def python38():
    path = os.environ.get("IPUVERIFY_TEST_PYTHON38")
    if not path:
        pytest.skip("set IPUVERIFY_TEST_PYTHON38 to a Python 3.8 that has numpy 1.24")
    return path
