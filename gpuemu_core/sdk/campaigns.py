"""Running campaigns, case folders, candidates, the store and the gate."""

from gpuemu_core.base.cores import cores
from gpuemu_core.base.text import inert
from gpuemu_core.candidates.bench import Bench
from gpuemu_core.candidates.tasks import Report, Task
from gpuemu_core.ci.model import LABELS, Entry, Run
from gpuemu_core.exchange import arrays, dumps, external_op, judging, tasks
from gpuemu_core.exchange.external_op import MAX_NAME, ExternalOp
from gpuemu_core.exchange.tasks import checksum
from gpuemu_core.fuzz.api import OVERRIDES, campaign_options
from gpuemu_core.fuzz.driver import drive
from gpuemu_core.fuzz.first_call import first_call
from gpuemu_core.fuzz.isolation import Worker
from gpuemu_core.model.severity import MEANINGS
from gpuemu_core.oracle.references import differentiable_inputs
from gpuemu_core.plugin.ci import (
    BenchFactory,
    ExecutorRequest,
    Gate,
    GateFinding,
    GateResult,
    LaneFactory,
)
from gpuemu_core.project.discovery import not_searched, sources
from gpuemu_core.project.settings import load_settings
from gpuemu_core.project.targets import load_op, load_target, resolve_target
from gpuemu_core.run.subject import Subject, prepare
from gpuemu_core.store import failures, tensors
from gpuemu_core.store.failures import SUFFIX, Record, Store
from gpuemu_core.store.tensors import MAX_FILE_BYTES
