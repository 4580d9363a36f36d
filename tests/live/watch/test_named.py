import pickle
import sys
import textwrap
import types

import numpy as np
import pytest

import gpuemu
from gpuemu_core.live.contracts import Request
from gpuemu_core.live.decorator import decorate
from gpuemu_core.live.watch import entries
from gpuemu_core.live.watch.replacing import replace_members
from tests.live.support import counts, normal, outcome

LIBRARY = """
    import numpy as np
    from os.path import join as fused_join

    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def fused(x):
        return softmax.__dict__.get("__wrapped__", softmax)(x) * 1.01

    def fused_too(x):
        return softmax.__dict__.get("__wrapped__", softmax)(x)

    class Base:
        def forward(self, x):
            return np.maximum(x, 0)

    class Derived(Base):
        pass

    TABLE = {"fast": fused, "layer": (Derived, {})}
"""


def module(monkeypatch, name, source):
    made = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, made)
    exec(textwrap.dedent(source), vars(made))
    return made


@pytest.fixture
def library(monkeypatch):
    return module(monkeypatch, "library", LIBRARY)


def watch(text, where):
    return all(replace_members(entry, where, where) for entry in entries.parse(text).entries)


def test_references_that_were_taken_earlier_are_checked(monkeypatch, library):
    user = module(
        monkeypatch,
        "user",
        """
        import collections, dataclasses, functools
        from library import fused, fused as renamed

        def by_default(x, f=fused): return f(x)
        def by_keyword(x, *, f=fused): return f(x)
        def closing_over(f): return lambda x: f(x)
        def apply(f, x): return f(x)

        class Layer:
            static = staticmethod(fused)
            def __init__(self): self.act = fused

        @dataclasses.dataclass(frozen=True, slots=True)
        class Slotted:
            act: object

        Layer.static  # fills the class's cache
        layer, slotted, nested = Layer(), Slotted(fused), [("name", (fused,))]
        named, ordered = collections.namedtuple("Pair", "f g")(fused, 0), collections.OrderedDict(f=fused)
        made = [closing_over(fused), functools.partial(fused), functools.partial(apply, fused)]
        made += [functools.partial(by_keyword, f=fused)]

        def callers():
            return [fused, renamed, by_default, by_keyword, Layer.static, layer.act, slotted.act,
                    nested[0][1][0], named.f, ordered["f"], *made]
        """,
    )
    assert watch("library:fused=softmax", library)
    for count, call in enumerate([*user.callers(), library.TABLE["fast"]], 1):
        call(normal(2, count + 1))
        assert counts().calls == counts().failed == count, call
    assert pickle.loads(pickle.dumps(user.renamed)) is library.fused


def test_a_table_is_named_by_its_keys(library):
    assert watch("library:TABLE[fast]=softmax, library:TABLE['layer']=relu", library)
    library.TABLE["fast"](normal(2, 3)), library.Derived().forward(normal(2, 3))
    assert outcome("TABLE[fast]")[:2] == (0, 1) and outcome("TABLE[layer]")[:2] == (1, 0)
    with pytest.raises(gpuemu.UsageError, match="did you mean 'fast'"):
        watch("library:TABLE[fats]=softmax", library)


def test_a_wildcard_leaves_out_what_is_foreign_or_checked_already(library):
    assert watch("library:fused=library:softmax, lib*:fused*=softmax", library)
    library.fused(normal(2, 3)), library.fused_too(normal(2, 3))
    gpuemu.flush()
    found = {name: (each.calls, each.failed) for name, each in gpuemu.stats().items()}
    assert found == {"fused": (1, 1), "fused_too": (1, 0)}
    assert not watch("library:nothing*=softmax", library)


def test_a_bare_wildcard_takes_what_is_named_like_a_builtin(library, caplog):
    assert watch("library:*", library)
    assert list(gpuemu.stats()) == ["softmax"] and not caplog.messages


def test_an_inherited_method_is_watched_only_in_the_class_that_was_named(library):
    watch("library:Derived.forward=relu", library)
    library.Base().forward(normal(3)), library.Derived().forward(normal(4))
    assert counts().calls == 1


def test_an_entry_wins_over_a_preset_in_either_order(library):
    preset = Request(name="preset", kind="known layer")
    decorate(library.Base, preset, "silu")
    watch("library:Base=relu, library:fused_too=softmax", library)
    assert decorate(library.fused_too, preset, "silu") is library.fused_too
    library.Base().forward(normal(3))
    assert outcome("Base")[:2] == (1, 0) and counts("preset").calls == 0


def test_a_ufunc_stays_itself_for_native_code():
    real, look_up = np.tanh, np.__getattr__  # not monkeypatch, whose own table would be rebound
    try:
        watch("numpy:tanh", np)
        assert np.array_equal(np.tanh(normal(5)), real(normal(5))) and outcome() == (1, 0, 0, {})
        assert getattr(np, real.__name__) is real and {real: 1}[np.tanh] and not hasattr(np, "tanhh")
    finally:
        vars(np).update(tanh=real, __getattr__=look_up)
