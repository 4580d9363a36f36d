"""What a framework needs to check live calls."""

from gpuemu_core.infer.calls import Reference
from gpuemu_core.infer.signatures import example, identifier, identifiers, op_for
from gpuemu_core.live import checks, config, frameworks, made_up_inputs, staged, trees
from gpuemu_core.live.attempt import Attempt, Declined
from gpuemu_core.live.checks import Check, Copier, Finding, Misfit, Retry
from gpuemu_core.live.contracts import Request, contract_for
from gpuemu_core.live.decorator import is_checked
from gpuemu_core.live.exits import at_end
from gpuemu_core.live.keys import KEYS, key_of
from gpuemu_core.live.log import LOG
from gpuemu_core.live.observer import Observer, judge_stopped, select
from gpuemu_core.live.op_calls import expected, rows_of
from gpuemu_core.live.privacy import described
from gpuemu_core.live.programs import steps
from gpuemu_core.live.programs.check import OVERWRITTEN, ProgramCheck
from gpuemu_core.live.programs.found import found_site
from gpuemu_core.live.programs.program import Deferred, Keep, Part, Program, Value, loaded
from gpuemu_core.live.programs.saving import save_program
from gpuemu_core.live.reference_calls import ReferenceCheck, ReferenceContract
from gpuemu_core.live.rows import Axis, Rows, guessed_rows
from gpuemu_core.live.site import SITES, LiveSite
from gpuemu_core.live.tallies import NOT_YET
from gpuemu_core.live.worker import WORKER, Cancelled
from gpuemu_core.live.wrapper import join_compiler, original
from gpuemu_core.model.op import Lineage
from gpuemu_core.model.verdict import inconclusive
from gpuemu_core.oracle.agreement import Emulation, agreement
from gpuemu_core.oracle.caveats import Caveats
from gpuemu_core.oracle.judge import judge
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.run.calls import with_reports
from gpuemu_core.run.trial import with_replays
