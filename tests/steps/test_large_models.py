"""The peak memory of a whole step of a 7B and a 13B model, compiled for an H100."""

import functools

import pytest

import optax_ext
from benchmarks.compiled import bytes_moved_by_layer, early_step, peak_bytes, whole_step
from benchmarks.models import LLAMAS
from benchmarks.storage import FIVE_BYTES, THREE_BYTES

pytestmark = pytest.mark.usefixtures("compiler")
ADAMW = functools.partial(optax_ext.adamw, 1e-3, **FIVE_BYTES)
PARAMETERS = 13.016e9


def test_on_an_h100_the_gradients_of_the_layers_are_never_stored():
    ordinary = whole_step(optax_ext.step, ADAMW(), LLAMAS["13B"], "bfloat16", "h100")
    early = early_step(ADAMW(), LLAMAS["13B"], "bfloat16", "h100")
    assert peak_bytes(ordinary) <= 7.3 * PARAMETERS
    assert peak_bytes(early) <= 72e9
    assert bytes_moved_by_layer(early, 40) <= 1.02 * bytes_moved_by_layer(ordinary, 40)


def test_on_an_h100_a_guarded_7b_step_in_3_bytes_fits_23_gigabytes():
    tx = optax_ext.adamw(1e-3, clip_norm=1.0, skip_nonfinite=True, **THREE_BYTES)
    assert peak_bytes(early_step(tx, LLAMAS["7B"], "bfloat16", "h100")) <= 23e9
