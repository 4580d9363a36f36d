"""Errors, dtypes, files, settings, templates, child processes and hooks."""

from gpuemu_core.base import dtypes, supervisor
from gpuemu_core.base.children import HEARTBEAT, Child, Ended, Server, ending, serve
from gpuemu_core.base.errors import (
    EXIT_FAULT,
    EXIT_PASSED,
    EXIT_UNJUDGED,
    EXIT_USAGE,
    NO_SCHEMA,
    BrokenReference,
    BuildError,
    KernelFault,
    Kind,
    Undefined,
    Unsupported,
    UsageError,
    ValidationError,
    can_emulate_here,
    located,
    missing_extra,
    one_line,
    unknown,
)
from gpuemu_core.base.files import os_errors, read_bytes, read_text, read_toml, sync_folder, write_atomically
from gpuemu_core.base.imports import when_imported
from gpuemu_core.base.lingering import lingers
from gpuemu_core.base.rng import Rng
from gpuemu_core.base.settings import (
    Amount,
    Count,
    Name,
    Names,
    listed,
    parse,
    parse_document,
    parse_value,
    read_json,
)
from gpuemu_core.base.templates import html_templates
from gpuemu_core.base.text import LOG, inert, inert_json, inert_lines, remark, show, visible
from gpuemu_core.plugin.hooks import PROJECT, Capability, hookimpl, manager, refused_plugins
from gpuemu_core.project.probes import probed, require_extra
