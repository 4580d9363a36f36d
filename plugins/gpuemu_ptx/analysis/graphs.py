"""Walks over directed graphs, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, KeysView
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def closure(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> KeysView[T]:
    """The starts, and all that they lead to, as a set that keeps the order in which they were found."""
    found = dict.fromkeys(starts)
    waiting = list(found)
    for node in waiting:
        for other in following(node):
            if other not in found:
                found[other] = None
                waiting.append(other)
    return found.keys()


def components(nodes: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[list[T]]:
    """Tarjan's strongly connected components, each after all those that it leads to."""
    lowest: dict[T, float] = {}
    open_nodes: list[T] = []
    path: list[tuple[T, int, Iterator[T]]] = []

    def enter(node: T) -> None:
        lowest[node] = len(open_nodes)
        path.append((node, len(open_nodes), iter(following(node))))
        open_nodes.append(node)

    for start in nodes:
        if start not in lowest:
            enter(start)
        while path:
            node, position, rest = path[-1]
            for other in rest:
                if other not in lowest:
                    enter(other)
                    break
                lowest[node] = min(lowest[node], lowest[other])
            else:
                path.pop()
                if lowest[node] < position:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
                    continue
                members = open_nodes[position:]
                del open_nodes[position:]
                lowest.update(dict.fromkeys(members, float("inf")))
                yield members
