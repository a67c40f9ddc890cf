"""Draws an optimizer, its wrappers and its surroundings, and compares the run with plainer ones.

Each draw has to agree with plain dicts on one device, and those with Optax in float32. The suite
takes the same few draws each time. `make test-deep` takes fresh ones for as long as it is told to.
"""

import random
import time

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from tests.combinations.recipes import recipes
from tests.combinations.runs import check, settings_for

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:.*(saves no memory|frozen weights|small steps are lost)"),
]
DRAWS = recipes().flatmap(lambda recipe: st.tuples(st.just(recipe), settings_for(recipe)))


def drawn(seed, count):
    """A failing draw is short enough to read, and too slow to shrink."""
    draws = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=20 * count,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(DRAWS)
    def collect(draw):
        draws.append(draw)

    collect()
    # Hypothesis starts with the simplest draws, and often varies the one before.
    return random.Random(seed).sample(list(dict.fromkeys(draws)), count)


def check_draw(recipe, setting):
    try:
        check(recipe, setting)
    except Exception as error:
        error.add_note(f"To repeat it: check({recipe}, {setting})")
        raise


@pytest.mark.parametrize("seed", range(4))
def test_seeded_draws_agree(seed):
    for draw in drawn(seed, count=4):
        check_draw(*draw)


def test_fresh_draws_agree(request, capsys):
    if not (minutes := request.config.getoption("--draw-minutes")):
        pytest.skip("make test-deep runs it")
    end, count, errors = time.monotonic() + 60 * minutes, 0, []
    while time.monotonic() < end:
        for draw in drawn(random.SystemRandom().getrandbits(32), count=4):
            count += 1
            try:
                check_draw(*draw)
            except Exception as error:
                errors.append(error)
                with capsys.disabled():
                    print(f"\n{error.__notes__[-1]}\n{error!r:.500}", flush=True)
        jax.clear_caches()
    with capsys.disabled():
        print(f"\n{count - len(errors)} of {count} draws agree on JAX {jax.__version__}.")
    if errors:
        raise ExceptionGroup("Some draws do not agree.", errors)
