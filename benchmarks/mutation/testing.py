"""Two ways to test a kernel: a default campaign, and `allclose` on one shape."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.mutation.mutants import NotRun
from gpuemu import Case
from gpuemu_core.base import dtypes
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.options import Options
from gpuemu_core.oracle.conduct import misconduct
from gpuemu_core.oracle.references import forward_problem, gradient_problem
from gpuemu_core.run.calls import call_kernel
from gpuemu_core.run.refusals import settled
from gpuemu_core.store.failures import Store

ONE_SHAPE_DTYPES = ("float32", "bfloat16")
ONE_SHAPE_TIMEOUT = 10.0  # Some mutants never return. A sound call takes a small part of a second.
# Each result gets the tightest of these, as both atol and rtol, at which the unmutated kernel passes.
TOLERANCES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 2e-2, 5e-2, 1e-1, 1.0)


def _results(observation):
    return [dtypes.widen(each) for each in (*observation.outputs, *observation.gradients.values())]


class OneShape:
    """A hand-written test: Gaussian values, one shape, a float64 reference, gradients if the campaign has them."""

    def __init__(self, campaign, sizes, dtype):
        # Such a test runs the kernel once, so it does not also run it as compiled code.
        options = replace(campaign.subject.options, engine="ttir", timeout=ONE_SHAPE_TIMEOUT)
        self.subject = subject = replace(campaign.subject, options=options)
        self.case = case = Case(subject.op, sizes=sizes, dtype=dtype)
        seen = call_kernel(subject, case).observation
        problem = (subject.op, case.inputs, subject.adapter)
        self.expected = list(forward_problem(*problem).expected)
        if seen.gradients:
            self.expected += gradient_problem(*problem, seen.upstream, list(seen.gradients)).expected
        self.tolerances = [
            next(each for each in TOLERANCES if np.allclose(actual, expected, each, each))
            for actual, expected in zip(_results(seen), self.expected, strict=True)
        ]

    def finding(self):
        """'values', or 'sanitizer' for a fault that on a GPU may or may not have shown; None if it passes."""
        seen = settled(self.subject, self.case, call_kernel(self.subject, self.case))
        if (verdict := misconduct(self.subject.op, seen)) is not None:
            return "sanitizer" if verdict.status == "fail" else None
        compared = zip(_results(seen), self.expected, self.tolerances, strict=True)
        return None if all(np.allclose(y, r, each, each) for y, r, each in compared) else "values"


class Bench:
    """Everything that tests one op, with or without gradients. Making one runs the unmutated campaign."""

    def __init__(self, subject, grad, iterations=Options.iterations, seed=0):
        self.subject = subject
        self.options = Options(iterations, seed, framework="torch", device="emulated", grad=grad)
        self.campaign, self.unmutated = self._fuzz(until_failure=False)

    @functools.cached_property
    def one_shape(self):
        names = [name for name in ONE_SHAPE_DTYPES if name in self.subject.op.dtypes]
        return {
            label: [OneShape(self.campaign, sizes, name) for name in names]
            for label, sizes in (("typical", self.subject.typical), ("ragged", self.subject.ragged))
        }

    def try_mutant(self, mutant, is_trusted=False):
        """A mutant that is trusted to be equivalent gets the one-shape tests, and no campaign."""
        if mutant.operator == "narrow_accumulator" and self.subject.op.dtypes == ("float32",):
            return {"outcome": "not reached"}
        one_shape = self.one_shape  # its tolerances come from the unmutated kernel
        try:
            with self.subject.holding(mutant):
                row = {"outcome": "trusted"} if is_trusted else self._first_failure(mutant)
                for label, tests in one_shape.items():
                    row[label] = next(filter(None, (test.finding() for test in tests)), None)
        except NotRun as reason:
            return {"outcome": str(reason)}
        return row

    def _fuzz(self, until_failure):
        """What `gpuemu.fuzz` does in one process, with a store that is thrown away."""
        statuses = set()

        def stop():
            return "killed" if until_failure and "fail" in statuses else None

        with tempfile.TemporaryDirectory() as folder:
            campaign = Campaign(
                self.subject.wrapper, self.subject.op, self.options, store=Store(Path(folder))
            )
            return campaign, drive(campaign, lambda case: statuses.add(case.status), stop)

    def _first_failure(self, mutant):
        result = self._fuzz(until_failure=True)[1]
        for number, case in enumerate(result.cases, 1):
            if case.status == "fail":
                return {"outcome": "killed", "case": number, "kind": case.kind, "cause": case.verdict.cause}
        is_gone = mutant.kernel in self.unmutated.launched and mutant.kernel not in result.launched
        if is_gone and result.rejected > self.unmutated.rejected:
            raise NotRun("does not compile")
        new_warnings = set(result.warnings) - set(self.unmutated.warnings)
        return {
            "outcome": "survived",
            "warned": any("sums in less than float32" in each for each in new_warnings),
        }
