"""Runs the suite on the machine's accelerator if it has one, and else on 8 CPU devices."""

import gc
import importlib.util
import os
from pathlib import Path

# All of this has to precede the import of JAX.
if not any(Path("/dev").glob("accel[0-9]*")) and "TPU_NAME" not in os.environ:
    # Without these, libtpu asks a cloud metadata server what it runs on.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
    os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if Path("/dev/nvidiactl").exists() else "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from benchmarks.compiled import TPUS
from optax_ext._src.engine import scalars
from optax_ext._src.formats import bits
from optax_ext._src.optimizers import outline
from pallas_kernels.running.dispatch import Request
from tests.helpers import HAS_GPU_KERNEL, backend_options
from tests.pairs import in_pairs

BEYOND = {
    "cpu": {"complex64", "complex128"},
    "gpu": {"complex64", "complex128", "float64"},
    "tpu": {"complex64", "complex128", "float64", "float16"},
}

gc.set_threshold(200_000)  # Tracing makes so many objects that collecting took 15% of the time.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="cross all options with all")
    parser.addoption("--draw-minutes", type=float, help="how long to draw fresh combinations")


@pytest.hookimpl(tryfirst=True)  # Before -k, so that CI's shares add up to one whole.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all-combinations"):
        items[:] = in_pairs(items)


@pytest.fixture(params=["xla", "cpu", "gpu", "tpu"])
def backend(request):
    """The options that force each backend in turn."""
    return backend_options(request.param)


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def kernel(request):
    return backend_options(request.param)


@pytest.fixture(params=["step", "update"])
def route(request):
    return request.param


@pytest.fixture
def compiler(request):
    """Needs the compiler of the test's `chip`, or else the GPU's."""
    chip = getattr(request.node, "callspec", None) and request.node.callspec.params.get("chip")
    platform, module = ("tpu", "libtpu") if chip in TPUS else ("gpu", "jax_cuda13_plugin")
    if chip != "cpu" and not (importlib.util.find_spec(module) and HAS_GPU_KERNEL):
        missing = (
            pytest.fail if platform in os.environ.get("REQUIRE_COMPILERS", "") else pytest.skip
        )
        missing(f"the {platform.upper()} compiler is missing: it needs {module} and Python 3.12")


@pytest.fixture
def noise_of_the_releases(monkeypatch):
    """They drew their noise with another hash. Only XLA's code can be made afresh with it."""
    monkeypatch.setattr(scalars, "noise_at", bits.scramble)
    monkeypatch.setattr(
        outline, "step_phase", lambda seed, count: scalars.step_key(seed, 0) + count
    )
    monkeypatch.setenv("OPTAX_EXT_BACKEND", "xla")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def _no_silent_fallback(monkeypatch, request):
    """Fails a test in which a forced kernel hands a leaf that it should take to XLA."""
    choose = Request.choose

    def checked(self, task, scalars, target):
        choice = choose(self, task, scalars, target)
        forced = self.backend != "auto" and target.platform
        dtypes = {x.dtype.name for x in task.elements.values()}
        excused = BEYOND.get(self.backend, set()) & dtypes
        if forced and task.size and not excused:
            assert choice.backend == self.backend, choice.reason
        return choice

    monkeypatch.setattr(Request, "choose", checked)


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """Thousands of live CPU executables exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
