"""Pairing a family of values with the dtype and the sizes in which its bug shows."""

from __future__ import annotations

from dataclasses import replace

from gpuemu_core.inputs.plans import Plan
from gpuemu_core.model.op import Op

# The dtype and shape class on each lap of the families' deck. None leaves what was dealt.
_AIMS: dict[str, tuple[tuple[str | None, str] | None, ...]] = {
    # Only float32 holds a mean large enough for a one-pass variance to cancel.
    "large_mean": (("float32", "edges"), None, ("float32", "wide")),
    # A row must span several blocks for the first to be wholly masked.
    "masked": ((None, "wide"), None, (None, "wide"), (None, "long")),
    # The square of an outlier overflows float16.
    "spikes": (("float16", "wide"), None, ("float16", "wide")),
    # A half sum stalls only after hundreds of equal terms.
    "constant": (None, ("bfloat16", "long"), None, ("bfloat16", "wide")),
}


def aimed(op: Op, plan: Plan, lap: int) -> Plan:
    """By chance alone, such a pairing comes up about once in a campaign."""
    aims = _AIMS.get(plan.family, (None,))
    if (aim := aims[lap % len(aims)]) is None:
        return plan
    dtype, shape_class = aim
    return replace(
        plan,
        dtype=dtype if dtype and dtype in op.dtypes else plan.dtype,
        shape_class=shape_class,
        layout="contiguous" if "contiguous" in op.layouts else plan.layout,
    )
