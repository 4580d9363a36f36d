"""From a step of a campaign to its case."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_core.fuzz.guidance.guide import UNSTEERABLE
from gpuemu_core.fuzz.guidance.steered import steered
from gpuemu_core.fuzz.recorded import recorded_case
from gpuemu_core.inputs.case import Case
from gpuemu_core.inputs.long_sums import FIRST_LONG_SUM, long_sum_seed
from gpuemu_core.inputs.plans import FIRST_SEED, pack, unpack
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.steps import Step
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.run.dealing import campaign_seed, fits_in_memory, shortened, within_memory
from gpuemu_core.run.gaps import FIRST_GAP, gap_case
from gpuemu_core.run.subject import Subject

# A dealt case that has another rank or is steered has its number raised by a multiple of this.
FIRST_VARIED = 2**40


def case_for(subject: Subject, header: Header, step: Step) -> Case | None:
    """None if the step is steered to where the op has no case."""
    op, adapter, options, number = subject.op, subject.adapter, subject.options, step.number
    if step.seed is not None:
        return Case.from_seed(op, step.seed)
    if step.recorded is not None:
        return recorded_case(op, step.recorded, options.seed, number)
    if number >= FIRST_SEED:
        return Case.from_seed(op, within_memory(op, adapter, number))
    if FIRST_GAP <= number < FIRST_VARIED:
        return gap_case(op, options, header, number, step.named_sizes)
    if FIRST_LONG_SUM <= number < FIRST_GAP:
        seed = long_sum_seed(op, options.seed, number - FIRST_LONG_SUM)
        return Case.from_seed(op, within_memory(op, adapter, seed))
    seed = campaign_seed(op, adapter, options.seed, number % FIRST_VARIED, options.strategy)
    if step.rank is not None:
        seed = pack(replace(unpack(seed), rank=step.rank))
    # It has failed already, and a wrong broadcast over a long axis would take all the memory.
    case = Case.from_seed(op, shortened(seed) if step.mixes_up_shapes else seed)
    if step.steering is None:
        return case
    aimed = steered(case, step.steering, number)
    return aimed if aimed and fits_in_memory(aimed, adapter) else None


def unsteerable() -> CaseResult:
    """What a step gives in place of a case. The schedule does not count it."""
    verdict = inconclusive("the op has no case that is quick to run and does this").noting(
        **{UNSTEERABLE: True}
    )
    return CaseResult(0, "rejected", verdict, "", {})
