"""Running the one stored failure again, in this process, where a planted fault is still in place."""

import contextlib

from gpuemu_core.model.saved import parse
from gpuemu_core.rerun.running import Runner
from gpuemu_core.rerun.search import Search
from gpuemu_core.store.failures import Store


def replayed():
    """The verdict's status, what is said of it, and the stored call."""
    (record,) = Store().listing().records
    outcome = Search(Runner("cpu", contextlib.nullcontext), record, parse(record.call, "it")).outcome()
    return outcome.verdict.status, outcome.note, record.call
