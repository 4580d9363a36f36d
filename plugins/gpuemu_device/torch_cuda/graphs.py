"""`torch.cuda.CUDAGraph`. torch's own `graph` and `make_graphed_callables` work on top of it."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast, get_args

import torch

from gpuemu_device.patches import Patch, around, stand_in, stand_ins
from gpuemu_device.recording import emulating, unsupported
from gpuemu_device.streams import graphs
from gpuemu_device.streams.clocks import DEFAULT_STREAM, current_stream, new_stream
from gpuemu_device.torch_cuda import frozen, streams, waits

_CAPTURE_STREAM = streams.Stream(stream_id=new_stream())
_pool_numbers = itertools.count(1)
# Graphs that share a pool keep each other's memory.
_pools: weakref.WeakValueDictionary[Any, frozen.Holdings] = weakref.WeakValueDictionary()


def pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


class Graph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._engines: list[Any] = []
        self.reset()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.cuda.CUDAGraph

    def reset(self) -> None:
        self._stream: int | None = None
        self._pool: Any = None
        self._holdings: frozen.Holdings | None = None
        self._executable: graphs.Executable | None = None

    def register_generator_state(self, generator: Any) -> None:
        self._engines.append(generator.engine)

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        if capture_error_mode not in get_args(graphs.Mode):
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        if self._executable:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if (stream := current_stream()) == DEFAULT_STREAM:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        capture = frozen.replaying().timeline.begin_capture(stream, cast(graphs.Mode, capture_error_mode))
        self._stream, self._pool = stream, pool or pool_handle()
        self._holdings = frozen.HOLDINGS[capture] = _pools.setdefault(self._pool, frozen.Holdings())
        self._holdings.engines = self._engines

    def capture_end(self) -> None:
        if current_stream() != self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        graph = frozen.replaying().timeline.end_capture(current_stream())
        if not graph.nodes:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be captured "
                "on wrong device or stream.",
                stacklevel=2,
            )
        self._executable = graphs.Executable(graph)

    def instantiate(self) -> None:
        self._captured("instantiate")

    def replay(self) -> None:
        executable, session = self._captured("replay"), frozen.replaying()
        waits.forbid_capture("Cannot prepare for replay during capturing stage.")
        session.before_launch(None, ())
        session.timeline.launch(executable, current_stream())

    def pool(self) -> Any:
        self._captured("pool()")
        return self._pool

    def enable_debug_mode(self) -> None:
        pass

    def _needs_the_driver(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("a torch graph's native handles, dumps and conditional nodes are not emulated")

    raw_cuda_graph = raw_cuda_graph_exec = debug_dump = get_graph_data = _needs_the_driver
    begin_capture_to_if_node = _needs_the_driver

    def _captured(self, method: str) -> graphs.Executable:
        if self._executable is None:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._executable


class AcceleratorGraph(Graph):
    """`torch.accelerator.Graph`, which captures the current stream."""

    def __init__(
        self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default"
    ) -> None:
        super().__init__()
        self._options = pool, "global" if capture_error_mode == "default" else capture_error_mode

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.accelerator.Graph

    def capture_begin(self, *_: Any, **__: Any) -> None:
        super().capture_begin(*self._options)

    def __enter__(self) -> None:
        streams.synchronize()
        self.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.capture_end()


def _with_stream(
    original: Callable[..., None],
    /,
    context: Any,
    cuda_graph: Any,
    pool: Any = None,
    stream: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """torch would keep an emulated stream for good."""
    original(context, cuda_graph, pool, stream or (_CAPTURE_STREAM if emulating() else None), *args, **kwargs)


def patches() -> list[Patch]:
    table: dict[str, Callable[..., Any]] = {
        "graph_pool_handle": pool_handle,
        "is_current_stream_capturing": waits.is_capturing,
    }
    return [
        *stand_ins(torch.cuda, table),
        *stand_ins(torch.cuda.graphs, table),
        stand_in(torch._C, "_host_emptyCache", lambda: None),
        around(torch.cuda.graph, "__init__", _with_stream),
    ]
