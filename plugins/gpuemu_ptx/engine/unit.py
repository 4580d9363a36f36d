"""What the functions of one kernel share while they are compiled."""

from __future__ import annotations

from gpuemu_ptx.engine.image import Image
from gpuemu_ptx.engine.layout import MAX_ROOTS
from gpuemu_ptx.engine.sites import Pointer, SiteInfo
from gpuemu_ptx.engine.spans import Span


class Unit:
    def __init__(self, image: Image, *, follows_wraps: bool) -> None:
        self.image, self.follows_wraps = image, follows_wraps
        self.symbols = {function: f"function{number}" for number, function in enumerate(image.functions)}
        self.first_nodes, self.nodes = {}, 0
        for function, flow in image.flows.items():
            self.first_nodes[function] = self.nodes
            self.nodes += len(flow.blocks)
        self.sites: list[SiteInfo] = []
        self.pointers: dict[Pointer, int] = {}
        self.variables: dict[Span, int] = {}
        self.may_spin = False
        self.called: set[str] = set()  # of the runtime's functions
        self.constants: dict[bytes, str] = {}

    def roots(self, pointers: list[Pointer]) -> int:
        """A bit for each, or 0 if there are too many to follow."""
        if len(self.pointers.keys() | set(pointers)) > MAX_ROOTS:
            return 0
        return sum({1 << self.pointers.setdefault(each, len(self.pointers)) for each in pointers})
