"""All that is worked out from the reference before a candidate is called."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_core.candidates.plans import AMPLE, UTMOST, Plan, Step
from gpuemu_core.candidates.scenes import Script
from gpuemu_core.candidates.tasks import Settled
from gpuemu_core.candidates.true_size import TrueSize
from gpuemu_core.infer.examples import own_outline
from gpuemu_core.infer.families import Family, Sizes
from gpuemu_core.infer.sizing import Sizing


class Syllabus:
    """Raises BrokenReference, or Settled if no candidate could be judged. Only the emulator can run a sample."""

    def __init__(self, family: Family, seed: int, *, can_sample: bool = True) -> None:
        self.family, self.sizing, self._can_sample = family, Sizing(family, own_outline(family)), can_sample
        self.plan = Plan(self.sizing, seed)
        if not UTMOST.allows(family.outline(self.plan.quick)):
            raise Settled("unjudged", "too_large", "the reference is too large even at its smallest sizes")
        self.script = Script(family, self.plan.quick)
        if self.script.habits.is_random:
            raise Settled("unjudged", "random", "the reference gives other results on each call")
        self._can_sample &= not self.script.strides(self.script.template)  # A sample's inputs are dense.
        self.true_size = TrueSize(self.script, self.sizing, self.plan.tiny)

    def own_step(self, sizes: Sizes) -> Step:
        return self.plan.step(sizes, "own") if self.family.draws_inputs else Step(sizes, 0)

    def at_true_size(self, *, in_doubt: bool) -> Step | None:
        """The most telling step that is worth its time: the whole problem, some rows of it, or only launches."""
        step, own = self.own_step(self.plan.own), self.sizing.own
        # An example's owner has the memory for it.
        limit = UTMOST if in_doubt or not self.family.draws_inputs else AMPLE
        if AMPLE.allows(own) or (limit.allows(own) and not self.family.draws_inputs):
            return step
        if self._can_sample and (kept := self.true_size.kept_within(limit)):
            return replace(step, kept=kept)
        if limit.allows(own):
            return step
        return replace(step, kept=0) if self._can_sample else None

    def is_large(self, step: Step) -> bool:
        """Whether running out of time there may show only that the emulator is slow."""
        outlines = self.family.outline(step.sizes), self.family.outline(self.plan.quick)
        here, usual = (each.steps if each else 0 for each in outlines)
        return step.kept is not None or here > 4 * usual
