"""A stand-in for a callable object that is not a plain function."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from typing import Any

from gpuemu_core.live.site import LiveSite
from gpuemu_core.model.registration import ATTRIBUTE
from gpuemu_core.plugin.live import Function


def proxy_for(kernel: Any, site: LiveSite) -> Any:
    def as_method(*args: Any, **kwargs: Any) -> Any:
        # A tf.function keeps one function for each instance.
        return kernel.__get__(args[0], type(args[0]))(*args[1:], **kwargs)

    binds = hasattr(type(kernel), "__get__")
    return _Proxy(kernel, site.checked(kernel), site.checked(as_method) if binds else None)


def native_like(native: Any, checked: Function) -> Any:
    """For the native function's own place: it equals that, and does not become a method in a class."""
    proxy = _Proxy(native, checked)
    vars(proxy).update({name: value for name, value in vars(checked).items() if name.startswith("__gpuemu")})
    return proxy


class _Proxy:
    """Keeps the object's attributes and type."""

    def __init__(self, kernel: Any, checked: Function, as_method: Function | None = None) -> None:
        vars(self).update(__wrapped__=kernel, _gpuemu_checked=checked, __doc__=kernel.__doc__)
        vars(self).update(_gpuemu_as_method=as_method, __module__=getattr(kernel, "__module__", None))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or self._gpuemu_as_method is None:
            return self
        bound = _Proxy(
            self.__wrapped__.__get__(instance, owner), functools.partial(self._gpuemu_as_method, instance)
        )
        vars(bound)[ATTRIBUTE] = vars(self).get(ATTRIBUTE)
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gpuemu_checked(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__gpuemu"):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        home, name = self.__module__, getattr(self, "__name__", "")
        if getattr(sys.modules.get(home), name, None) is self:  # where pickle would look for the kernel
            return pkgutil.resolve_name, (f"{home}:{name}",)
        return _itself, (self.__wrapped__,)

    def __eq__(self, other: object) -> bool:
        """Tables of functions, such as those behind `__torch_function__`, take it for the kernel."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _itself(value: Any) -> Any:
    return value
