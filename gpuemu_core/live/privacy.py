"""What may be said of a live call. Its tensors are users' data, and so is anything worked out from one element.

Text is rebuilt from what is known to be safe. Nothing is let through because it looks harmless.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import BrokenReference
from gpuemu_core.live.trees import is_library
from gpuemu_core.model.verdict import Verdict
from gpuemu_core.plugin.live import Form

# Details that hold no element of a tensor.
_STATIC = (
    "kernel",
    "file",
    "line",
    "argument",
    "assertion",
    "operation",
    "passes_as",
    "sampled",
    "unchecked",
    "narrow_steps",
    "allowed_steps",
    "narrow_sums",
    "drift",  # a ratio over many elements
)
# Kinds whose message the judge makes from names, shapes, dtypes and counts.
_ABOUT_FORM = ("shape", "dtype", "input_mutated", "alias")
# Python words these itself, from names and types.
_ABOUT_CODE = (TypeError, AttributeError, NameError, ImportError)
_COUNT = re.compile(r"[a-zA-Z ,']*(float64, )?\d+ of \d+ elements[\w ]*")
_NUMBER = re.compile(r"(?<!\w)(?<!\.py:)[-+]?(\d[\w.]*([-+]\d+)?|nan\b|inf\b)")


def without_values(verdict: Verdict, forms: Mapping[str, Form]) -> Verdict:
    """A score is an element divided by its budget. Where the inputs hold indices, a position may be one too."""
    has_indices = any(not dtypes.is_float(form.dtype) and form.dtype != "bool" for form in forms.values())
    message = _message(verdict)
    if verdict.worst is not None and not has_indices:
        message += f", at {verdict.output}{list(verdict.worst.index)}"
    return replace(
        verdict,
        message=message,
        score=None,
        worst=None,
        comparison=None,
        where=None if has_indices else verdict.where,
        warnings=tuple(map(without_numbers, verdict.warnings)),
        details={name: verdict.details[name] for name in _STATIC if name in verdict.details},
    )


def without_numbers(text: str) -> str:
    return _NUMBER.sub("…", text)


def described(error: BaseException) -> str:
    """An exception's type and place, and those of its words that stand in the source that raised it."""
    if isinstance(error, BrokenReference):
        if error.__cause__ is None:
            return str(error)  # about shapes
        return f"{re.split(':| raised ', str(error))[0]}: {described(error.__cause__)}"
    frames, text = list(traceback.walk_tb(error.__traceback__)), " ".join(str(error).split())
    literals = (each for frame, _ in frames[-1:] for each in frame.f_code.co_consts if isinstance(each, str))
    found = [each.strip() for each in literals if len(each.strip()) > 2 and each.strip() in text]
    words = " … ".join(sorted(found, key=text.index))
    if not words and isinstance(error, _ABOUT_CODE):
        words = without_numbers(text)
    own = [(frame, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__"))]
    place = "".join(
        f" at {PurePath(frame.f_code.co_filename).name}:{line}" for frame, line in (own or frames)[-1:]
    )
    return type(error).__name__ + place + f": {words}" * bool(words)


def places(error: BaseException) -> str:
    """A traceback without any exception's text."""
    return "".join(traceback.format_tb(error.__traceback__)) + (
        places(error.__cause__) if error.__cause__ else ""
    )


def _message(verdict: Verdict) -> str:
    details = verdict.details
    if verdict.kind == "invariant":
        return verdict.message.partition(":")[0]
    if counted := _COUNT.match(verdict.message):
        return verdict.message if verdict.kind in _ABOUT_FORM else counted[0]
    if "line" in details:  # The device found it.
        place = f"{details.get('kernel', 'the kernel')} at {details.get('file')}:{details['line']}"
        place += f", through {details['argument']}" if "argument" in details else ""
        return place + (f": device_assert failed: {details['assertion']}" if "assertion" in details else "")
    return verdict.message if verdict.kind in _ABOUT_FORM else without_numbers(verdict.message)
