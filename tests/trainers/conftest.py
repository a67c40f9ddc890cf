import jax
import pytest


@pytest.fixture(autouse=True)
def _with_jaxs_own_defaults():
    with jax.numpy_rank_promotion("allow"):
        yield
