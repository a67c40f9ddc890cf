"""Crosses a test's options in pairs, rather than all with all.

A fault hardly ever needs three particular options at once. Some options only take turns: the two
routes, since `step` is `update` and `apply_updates`, and the slow Pallas interpreters, unless the
test is marked `crosses_interpreters`. `--all-combinations` runs every case.
"""

import collections
import itertools


def _demands(item):
    """The single options, and the pairs of options, that this case covers."""
    params = item.callspec.params
    take_turns = {params.get("route")}
    if not item.get_closest_marker("crosses_interpreters"):
        take_turns |= {params.get("backend"), params.get("kernel")} & {"gpu", "tpu"}
    options = list(enumerate(item.callspec._idlist))
    crossed = [x for x in options if x[1] not in take_turns]
    return {*options, *itertools.combinations(crossed, 2)}


def _covering(cases):
    demands = {item: _demands(item) for item in cases}
    uses = collections.Counter()

    def merit(item):
        return sum(not uses[x] for x in demands[item]), -sum(uses[x] for x in demands[item])

    while merit(best := max(demands, key=merit))[0]:
        uses.update(demands[best])
        yield best


def in_pairs(items):
    by_test = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            by_test[item.path, item.originalname].append(item)
    kept = {item for cases in by_test.values() for item in _covering(cases)}
    return [item for item in items if item in kept or not hasattr(item, "callspec")]
