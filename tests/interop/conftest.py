import os

import pytest


@pytest.fixture
def torch():
    return __import__("torch") if os.environ.get("REQUIRE_TORCH") else pytest.importorskip("torch")
