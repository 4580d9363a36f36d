"""Two ways to test a kernel: a default campaign, and `allclose` on one shape."""

import numpy as np

from benchmarks.mutation.mutants import installed, is_compiled_out
from gpuemu import Case
from gpuemu_core.base import dtypes
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.model.options import Options
from gpuemu_core.oracle.conduct import misconduct
from gpuemu_core.oracle.references import forward_problem, gradient_problem
from gpuemu_core.run.calls import call_kernel
from gpuemu_core.run.refusals import settled

ONE_SHAPE_DTYPES = ("float32", "bfloat16")
# Each result gets the tightest of these, as both atol and rtol, at which the unmutated kernel passes.
TOLERANCES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 2e-2, 5e-2, 1e-1, 1.0)


class Unstored:
    """Runs a campaign's cases without storing failures. A case in `done` is not run again."""

    survives_crashes = False

    def __init__(self, campaign, done=()):
        self.campaign, self.header, self.done = campaign, campaign.header, dict(done)

    def run(self, step):
        if step.number not in self.done:
            self.done[step.number] = self.campaign.run(step)
        return self.done[step.number]


def _results(observation):
    return [dtypes.widen(each) for each in (*observation.outputs, *observation.gradients.values())]


class OneShape:
    """A hand-written test: Gaussian values, one shape, a float64 reference, gradients if the campaign has them."""

    def __init__(self, campaign, sizes, dtype):
        self.subject = subject = campaign.subject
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

    def __init__(self, subject, grad, iterations):
        options = Options(iterations, framework="torch", device="emulated", grad=grad)
        self.subject, self.campaign = subject, Campaign(subject.wrapper, subject.op, options)
        self.runner = Unstored(self.campaign)
        self.unmutated = drive(self.runner)
        names = [name for name in ONE_SHAPE_DTYPES if name in subject.op.dtypes]
        self.one_shape = {
            label: [OneShape(self.campaign, sizes, name) for name in names]
            for label, sizes in (("typical", subject.typical), ("ragged", subject.ragged))
        }

    def try_mutant(self, mutant):
        function = self.subject.jit_function(mutant.kernel)
        nothing_narrower = mutant.operator == "narrow_accumulator" and self.subject.op.dtypes == ("float32",)
        if nothing_narrower or is_compiled_out(mutant, function):
            return {"outcome": "not reached"}
        with installed(function, mutant.source):
            row = self._first_failure(mutant)
            for label, tests in self.one_shape.items():
                row[label] = next(filter(None, (test.finding() for test in tests)), None)
        return row

    def _first_failure(self, mutant):
        # A case that never launches the mutated kernel ends as it did without the mutation.
        unaffected = {at: case for at, case in self.runner.done.items() if mutant.kernel not in case.launched}
        runner, seen = Unstored(self.campaign, unaffected), []
        result = drive(runner, seen.append, lambda: "killed" if seen and seen[-1].status == "fail" else None)
        if result.failed:
            last = result.cases[-1]
            return {"outcome": "killed", "case": len(seen), "kind": last.kind, "cause": last.verdict.cause}
        tried = [case for at, case in runner.done.items() if at not in unaffected]
        if tried and all(case.status == "rejected" for case in tried):
            return {"outcome": "does not compile"}
        new_warnings = set(result.warnings) - set(self.unmutated.warnings)
        return {
            "outcome": "survived",
            "warned": any("sums in less than float32" in each for each in new_warnings),
        }
