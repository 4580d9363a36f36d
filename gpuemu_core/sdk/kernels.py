"""Ops, cases and observations, and the interfaces that adapters, devices and engines implement."""

from gpuemu_core.adapters import adapter_for
from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.adapters.immutable import (
    IN_REFERENCE,
    ImmutableArgument,
    Spec,
    Traces,
    narrowed,
    running_reference,
)
from gpuemu_core.adapters.numpy_adapter import HostArgument
from gpuemu_core.adapters.spectral import spectral_error
from gpuemu_core.inputs.case import Case
from gpuemu_core.model import engines
from gpuemu_core.model.binding import bind_sizes
from gpuemu_core.model.calling import collect_outputs, flatten, kernel_arguments
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.coverage import OUTCOMES, Condition, Constant, Coverage, Site, SiteKind, Visit
from gpuemu_core.model.layouts import Layout, poison
from gpuemu_core.model.observation import DeviceRecord, EngineRun, Launch, Narrowing, Observation
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import DEFAULT_ARCH, Job, Options, parse_engine
from gpuemu_core.model.parameters import VARIADIC, parameters_of
from gpuemu_core.model.registration import SUSPENDED, suspended
from gpuemu_core.model.seeds import format_seed, parse_seed
from gpuemu_core.model.signature import LEADING, Param, is_of_type
from gpuemu_core.model.solver import nearest, solve
from gpuemu_core.model.steps import Step
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.ops import all_ops, find_op, resolve_op
from gpuemu_core.plugin.adapter import (
    Adapter,
    Arithmetic,
    FlatFunction,
    Jitter,
    Placed,
    Pullback,
    Report,
    Shuffle,
    backward_sum_error,
)
from gpuemu_core.plugin.device import SHORT_GRID, Engine, Ration, Sample, Session, SessionRequest
from gpuemu_core.plugin.emulation import caught_by_name, emulate, find_engines, require_session
from gpuemu_core.plugin.live import (
    Draws,
    Fetch,
    Form,
    Function,
    GradientSink,
    LaunchListener,
    LiveAdapter,
    Loan,
    NotNow,
    Onlooker,
    Preset,
    Selection,
    Tracker,
    Unchecked,
    Witness,
)
from gpuemu_core.plugin.modules import Holder, Mode, Modules, Pair, Slot, Work
from gpuemu_core.plugin.saving import Saver
from gpuemu_core.run.exceptions import instruction_at, steps_of
