"""How long the backward pass holds gradients that no scan stacks, as in a Python loop of layers."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence

from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from pallas_kernels.backends.gpu.config import Config
from pallas_kernels.tracing.graph import HANDS_ON, REARRANGES, Node, Operation

_MOST_GROUPS = 64
_TAKE_NO_MEMORY = REARRANGES - {"convert_element_type"}


def nbytes(node: Node) -> int:
    return node.aval.size * node.aval.dtype.itemsize


def _total(nodes: Iterable[Node]) -> int:
    return sum(map(nbytes, nodes))


class Lifetimes:
    """A gradient is held from its first term to its last, if its jobs then run at once."""

    def __init__(self, sources: Sequence[Node], graph: TrainingGraph) -> None:
        self._graph = graph
        self._times: Mapping[Operation | None, int] = collections.defaultdict(
            int, {operation: time for time, operation in enumerate(graph.operations)}
        )
        self._sources = sorted(sources, key=self.end)
        self._starts = {source: self._start(source) for source in sources}
        self._held = {
            time: [x for x in sources if self._starts[x] <= time <= self.end(x)]
            for time in map(self.end, sources)
        }
        most = max(self._held.values(), key=_total, default=[])
        self.passing_bytes = {x: 0 if x in most else nbytes(x) for x in sources}
        """Those of each gradient that is not held when the most are."""

    def end(self, source: Node) -> int:
        return self._times[source.maker]

    def _start(self, source: Node) -> int:
        earliest, terms = self.end(source), [source]
        while terms:
            term = terms.pop().path(HANDS_ON)[0]
            earliest = min(earliest, self.end(term)) if term.maker else earliest
            terms += term.inputs if term.operation == "add_any" else ()
        return earliest

    def _last_reads_of_activations(self) -> dict[Node, int]:
        """XLA computes some of them anew rather than store them, so this errs on the high side."""
        backward, last = self._graph.backward, dict[Node, int]()
        for operation in filter(backward.__contains__, self._graph.operations):
            stored = (node.path(_TAKE_NO_MEMORY)[0] for node in operation.inputs)
            last |= {
                x: self._times[operation] for x in stored if x.maker and x.maker not in backward
            }
        return last

    def _held_by_the_ordinary_step(self, time: int, *, has_norm: bool) -> list[Node]:
        """Without a norm to wait for, it too frees the gradients after each launch of a kernel."""
        complete = [x for x in self._sources if self.end(x) < time]
        if not has_norm:
            sizes = Config()
            complete = [x for x in complete if x.aval.size < sizes.fewest_elements_alone]
            complete = complete[-sizes.most_tasks_after_backward_pass :]
        return complete + self._held[time]

    def saved_bytes(self, *, has_norm: bool, runs_twice: bool) -> dict[Node, int]:
        """Each gradient's share of what early updates take off the step's peak.

        The ordinary step frees activations as its gradients pile up, so it may peak at the start.
        The first of two backward passes frees none.
        """
        last_reads = self._last_reads_of_activations()
        ordinary = early = 0
        for time, held in self._held.items():
            activations = _total(x for x, last in last_reads.items() if last >= time)
            piled_up = self._held_by_the_ordinary_step(time, has_norm=has_norm)
            ordinary = max(ordinary, activations + _total(piled_up))
            early = max(early, (_total(last_reads) if runs_twice else activations) + _total(held))
        saved, passing = max(ordinary - early, 0), max(sum(self.passing_bytes.values()), 1)
        return {source: own * saved // passing for source, own in self.passing_bytes.items()}

    def _tiniest(self, most_bytes: float) -> set[Node]:
        """The smallest gradients, as many as fit in these bytes together."""
        by_size = sorted(self._sources, key=nbytes)
        totals = itertools.accumulate(map(nbytes, by_size))
        return {x for x, total in zip(by_size, totals, strict=True) if total < most_bytes}

    def groups(self) -> list[list[Node]]:
        """The gradients in the order in which they appear, with small ones together.

        The tiniest, such as those of norms, wait for each other, or each would cost a launch.
        """
        least = _total(self._sources) / _MOST_GROUPS
        tiniest = self._tiniest(least / 4)
        groups: list[list[Node]] = [[]]
        for source in (x for x in self._sources if x not in tiniest):
            last = groups[-1]
            if last and self.end(last[-1]) != self.end(source) and _total(last) >= least:
                groups.append([])
            groups[-1].append(source)
        return [*groups, [x for x in self._sources if x in tiniest]]
