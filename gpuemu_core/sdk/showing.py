"""A kernel's prints and breakpoints: which call they are for, and the way to whoever is looking."""

from gpuemu_core.base.audience import advise
from gpuemu_core.base.breakpoints import chosen_debugger, note_skipped, served
from gpuemu_core.base.files import short_path
from gpuemu_core.base.pauses import is_paused, running_time
from gpuemu_core.base.showing import is_in_a_call, is_shown, note_hidden_print, note_launch, show_labelled
