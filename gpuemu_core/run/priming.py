"""The calls that come before a primed case's own."""

from __future__ import annotations

from gpuemu_core.base.rng import Rng
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.observation import Observation
from gpuemu_core.oracle.conduct import misconduct
from gpuemu_core.run.calls import Call, call_kernel
from gpuemu_core.run.subject import Subject

# A value frozen into compiled code can be the second call's, so one earlier call is not enough.
_EARLIER_CALLS = 2


def prime(subject: Subject, case: Case) -> Call:
    """Makes any earlier calls on one set of arrays. Returns the last if it left them sound, or what went wrong."""
    last = Call()
    for number in range(_EARLIER_CALLS if case.history == "primed" else 0):
        # Other scalars expose a plan that froze one; the same scalars, a cache that has them in its key.
        same_scalars = number > 0 and Rng(case.seed, "same scalars").chance(0.5)
        call = call_kernel(subject, case.earlier_call(number, same_scalars=same_scalars), reuse=last.placed)
        record = call.observation.device
        if record.findings or record.unchecked or (record.failed_launches and call.raised is None):
            return Call(Observation(device=record))
        # Memory that an earlier call damaged would be blamed on this one.
        last = call if misconduct(subject.op, call.observation) is None else Call()
    return last
