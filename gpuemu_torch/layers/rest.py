"""Which of a model's forward passes its layers look at.

Making a key for each of several hundred calls costs a small model 3% of a pass. So once it is warm, the model
makes one key, and its layers only count their calls unless that key is new.
"""

from __future__ import annotations

from collections.abc import Hashable

from gpuemu_core.sdk.live import config

_FIRST_PASSES, _PERIOD = 64, 32
# Passes with new keys: so many at once, and then this share of all.
_MOST_NEW, _NEW_SHARE = 2048, 1 / 16
_MOST_KEYS = 8192


class Rest:
    def __init__(self) -> None:
        self.is_on = self.is_in_pass = False
        settings = config.current()
        self._is_allowed = settings.mode != "raise" and settings.sample_rate is None
        self._seen: set[Hashable] = set()
        self._passes, self._credit = 0, float(_MOST_NEW)

    def begin(self, key: Hashable) -> None:
        self._passes += 1
        self._credit = min(_MOST_NEW, self._credit + _NEW_SHARE)
        if is_new := key not in self._seen and self._credit >= 1:
            if len(self._seen) >= _MOST_KEYS:
                self._seen.clear()
            self._seen.add(key)
            self._credit -= 1
        is_due = is_new or self._passes <= _FIRST_PASSES or self._passes % _PERIOD == 0
        self.is_on, self.is_in_pass = self._is_allowed and not is_due, True

    def end(self) -> None:
        self.is_on = self.is_in_pass = False
