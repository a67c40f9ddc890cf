"""Draws an optimizer, its wrappers and its surroundings, and compares the run with plainer ones.

Each draw has to agree with plain dicts on one device, and those with Optax in float32. One with
tiny steps has to cover float32's distance. The suite takes the same few draws each time, which have
each option among them. `make test-deep` takes fresh ones for as long as it is told to.
"""

import random
import time

import jax
import pytest

from tests.combinations import settings
from tests.combinations.runs import check

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:.*(saves no memory|frozen weights)"),
]
SEEDED = settings.seeded_share()


def check_draw(draw):
    try:
        check(draw)
    except Exception as error:
        error.add_note(f"To repeat it: check({draw})")
        raise


@pytest.mark.parametrize("number", range(len(SEEDED)))
def test_seeded_draws_agree(number):
    check_draw(SEEDED[number])


def test_the_seeded_draws_have_every_option():
    options = (
        settings.RECIPE_OPTIONS | settings.SETTING_OPTIONS | {"wrapper": settings.ALL_WRAPPERS}
    )
    wanted = {(name, x) for name, values in options.items() for x in values}
    wanted |= {("compact", "sparse"), ("compact", "absent")}
    assert wanted - set().union(*(draw.features() for draw in SEEDED)) == set()


def test_fresh_draws_agree(request, capsys):
    if not (minutes := request.config.getoption("--draw-minutes")):
        pytest.skip("make test-deep runs it")
    end, count, errors = time.monotonic() + 60 * minutes, 0, []
    while time.monotonic() < end:
        count += 1
        try:
            check_draw(settings.drawn(random.SystemRandom()))
        except Exception as error:
            errors.append(error)
            with capsys.disabled():
                print(f"\n{error.__notes__[-1]}\n{error!r:.500}", flush=True)
        if count % 4 == 0:
            jax.clear_caches()
    with capsys.disabled():
        print(f"\n{count - len(errors)} of {count} draws agree on JAX {jax.__version__}.")
    if errors:
        raise ExceptionGroup("Some draws do not agree.", errors)
