"""The course of an update that a rule, `fuse` and Muon share. Each brings arrays and maths."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax

from optax_ext._src.chains import listener
from optax_ext._src.chains.offers import Offers
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.engine.body import UPDATE_SQUARES, LeafBody, Maths
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.plan import Leaves, Plan
from optax_ext._src.engine.scalars import StepScalars, step_key, step_phase
from optax_ext._src.engine.sources import results_of
from optax_ext._src.formats.storage import Formats
from optax_ext._src.formats.weight import MASTER, PARAM, STEP, UPDATE
from optax_ext._src.optimizers.settings import Settings
from optax_ext._src.state.counts import next_count
from pallas_kernels.tasks.task import Arrays


class Counts(NamedTuple):
    steps: jax.Array
    """Those that were taken. They seed the noise."""
    skipped: jax.Array


@functools.partial(jax.jit, static_argnames=("is_noisy", "has_phase"))
def _advanced(
    old: Counts, verdict: Verdict, seed: jax.Array, *, is_noisy: bool, has_phase: bool
) -> tuple[StepScalars, Counts]:
    steps = next_count(old.steps, seeds_noise=is_noisy)
    phase = step_phase(seed, steps) if has_phase else None
    step = verdict.step._replace(noise_key=step_key(seed, steps), noise_phase=phase)
    return step, Counts(step.unless_skipped(steps, old.steps), verdict.counted(old.skipped))


class Outline:
    def __init__(self, leaves: Leaves, settings: Settings, *, aims_at_weights: bool = True) -> None:
        self.leaves = leaves
        self._settings = settings
        self._request = settings.request.in_environment()
        self._offers = Offers(leaves, aims_at_weights=aims_at_weights)

    def job(
        self, plan: Plan, maths: Maths, formats: Formats, arrays: Arrays, written: Sequence[str]
    ) -> Job:
        """The job that moves a leaf. Of the `arrays`, it replaces the master and the `written`."""
        offers = self._offers
        is_aimed = offers.moves_weights and not offers.is_plain(plan)
        results = [*written, *(arrays.keys() & {MASTER} if is_aimed else ()), UPDATE]
        state_bytes = sum(x.nbytes for x in arrays.values())
        if offers.moves_weights:
            arrays = arrays | {PARAM: self.leaves.param(plan.position)}
        if offers.new_weight(plan):
            results += [PARAM, UPDATE_SQUARES] if listener.current().meter.per_leaf else [PARAM]
        # Rounding to nearest, with no master, is asked to lose small steps as PyTorch does.
        if offers.exact_step(plan) and (formats.stochastic or formats.weight.master):
            results.append(STEP)
        body = LeafBody(
            maths=maths,
            formats=formats,
            noisy=formats.needs_noise(writes_weight=is_aimed),
            writes_param=PARAM in results,
            update_dtype=plan.update_dtype,
            is_aimed=is_aimed,
            writes_step=STEP in results,
        )
        return Job(plan, arrays, body, tuple(results), state_bytes=state_bytes)

    def run(self, jobs: Sequence[Job], step: StepScalars, verdict: Verdict) -> dict[int, Arrays]:
        return results_of(jobs, step, self._request, is_read_twice=verdict.norm is not None)

    def pending(
        self,
        move: Callable[[StepScalars, Verdict, Counts], Finished],
        *,
        plans: Sequence[Plan],
        formats: Collection[Formats],
        counts: Counts,
        is_noisy: bool = True,
    ) -> Pending:
        """`move` gets the step's factors and noise, the verdict, and the counts after the step."""
        seed = self._settings.seed
        has_phase = any(each.shared_array for each in formats)

        def finish(verdict: Verdict) -> Finished:
            step, new = _advanced(counts, verdict, seed, is_noisy=is_noisy, has_phase=has_phase)
            return dataclasses.replace(move(step, verdict, new), seed=seed)

        return Pending(
            leaves=self.leaves,
            plans=plans,
            formats=formats,
            guards=self._settings.guards,
            request=self._request,
            finish=finish,
        )
