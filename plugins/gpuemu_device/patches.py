"""Replacing attributes of libraries for as long as any thread needs them replaced."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from gpuemu_core.sdk.basics import lingers, when_imported
from gpuemu_device.recording import emulating

ABSENT: Any = object()


class Patch:
    """One attribute. `build(patch)` makes its replacement, which finds the real one in `patch.original`."""

    def __init__(self, owner: Any, name: str, build: Callable[[Patch], Any]) -> None:
        self.owner = owner
        self.name = name
        self.original: Any = getattr(owner, name, None)
        self._replacement = build(self)
        self._saved = ABSENT
        self._attributes = vars(owner)

    def apply(self) -> None:
        self._saved = vars(self.owner).get(self.name, ABSENT)
        if self._saved is not self._replacement:
            self.original = getattr(self.owner, self.name, None)
        self._set(self._replacement)

    def renew(self) -> None:
        if self._attributes.get(self.name, ABSENT) is not self._replacement and self.name != "__class__":
            self._set(self._replacement)

    def undo(self) -> None:
        self._set(self.original if self.name == "__class__" else self._saved)

    def _set(self, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.owner, self.name, value)
        elif self.name in vars(self.owner):
            delattr(self.owner, self.name)


class PatchSet:
    """Patches that are in place from the first entry, by any thread, until the last exit.

    Those that `may_linger` do nothing outside a session, and stay to the end of a campaign: replacing an
    attribute also empties the interpreter's caches for its class or module.
    """

    def __init__(self, patches: Iterable[Patch], *, may_linger: bool = False) -> None:
        self._patches: list[Patch] = []
        self._uppermost: dict[tuple[int, str], Patch] = {}  # One attribute may have several.
        self._may_linger, self._is_lingering = may_linger, False
        self._users = 0
        self._lock = threading.RLock()
        self._extend(patches)

    def on_import(self, name: str, build: Callable[[Any], Iterable[Patch]]) -> None:
        """For a module that takes seconds to load, and is patched only once somebody else has imported it."""
        when_imported(name, lambda module: self._extend(build(module)))

    def _extend(self, patches: Iterable[Patch]) -> None:
        with self._lock:
            for patch in patches:
                self._patches.append(patch)
                self._uppermost[id(patch.owner), patch.name] = patch
                if self._users:
                    patch.apply()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                for patch in self._patches:
                    patch.apply()
                self._is_lingering = self._may_linger and lingers(self._release)
                self._users += self._is_lingering
            elif self._is_lingering and self._users == 1:
                self._renew()
            self._users += 1

    def _renew(self) -> None:
        """Whatever an earlier call put in a patch's place must not outlast that call."""
        for patch in self._uppermost.values():
            patch.renew()

    def _release(self) -> None:
        with self._lock:
            self._is_lingering = False
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for patch in reversed(self._patches):
                    patch.undo()


class _Replacement:
    """A function that compares equal to the one it replaces.

    torch.compile keeps tables of functions for good, and may fill them while a session is open.
    """

    def __init__(self, patch: Patch, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, patch.original)
        self._patch, self._wrapper, self._replaced = patch, wrapper, patch.original or ABSENT

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._patch.original, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._replaced

    def __hash__(self) -> int:
        return hash(self._replaced)


def replaced_by(value: Any) -> Any:
    """The library's own function, if `value` stands in for one."""
    return value._patch.original if type(value) is _Replacement else None


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Route every call through `wrapper(original, *args, **kwargs)`."""
    return Patch(owner, name, lambda patch: _Replacement(patch, wrapper))


def stand_in(
    owner: Any, name: str, emulated: Callable[..., Any], when: Callable[[], Any] = emulating
) -> Patch:
    """Call `emulated` in threads that are emulating. A captured reference stays right in later sessions."""

    def choose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (emulated if when() else original)(*args, **kwargs)

    return around(owner, name, choose)


def stand_ins(owner: Any, table: dict[str, Callable[..., Any]]) -> list[Patch]:
    """Stand-ins for those names that this version of the library has."""
    return [stand_in(owner, name, emulated) for name, emulated in table.items() if hasattr(owner, name)]
