"""Entry point. Every pytest run loads this, so it imports nothing of ours until an option asks."""

from __future__ import annotations

import contextlib

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpuemu")
    group.addoption("--gpuemu-iterations", type=int, metavar="N", help="cases in every campaign")
    group.addoption("--gpuemu-seed", metavar="S", help="seed of every campaign, in decimal or hex")
    group.addoption("--gpuemu-emulate", action="store_true", help='make "cuda" and Triton work without a GPU')
    group.addoption("--gpuemu-arch", metavar="A", help="the GPU to emulate (default sm_90)")
    group.addoption("--gpuemu-engine", metavar="E", help="how Triton is run: auto, ttir or ptx")
    group.addoption("--gpuemu-kernels", action="store_true", help="fuzz each decorated kernel as a test")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, because a conftest.py often asks about the GPU as it is imported."""
    given = early_config.known_args_namespace
    chosen = {name: getattr(given, f"gpuemu_{name}") for name in ("iterations", "seed", "arch", "engine")}
    overrides = {name: value for name, value in chosen.items() if value is not None}
    if not (overrides or given.gpuemu_emulate or given.gpuemu_kernels):
        return
    from gpuemu_core.sdk.campaigns import OVERRIDES, campaign_options
    from gpuemu_core.sdk.kernels import SessionRequest, require_session
    from gpuemu_pytest.findings import SwallowedFindings
    from gpuemu_pytest.kernels import KernelTests, as_usage_error

    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    stack.callback(OVERRIDES.clear)
    OVERRIDES.update(overrides)
    with as_usage_error():
        options = campaign_options({})
        if given.gpuemu_emulate:
            request = SessionRequest(arch=options.arch, engine=options.engine, spans="program")
            session = stack.enter_context(require_session(request))
            early_config.pluginmanager.register(SwallowedFindings(session))
    if given.gpuemu_kernels:
        early_config.pluginmanager.register(stack.enter_context(contextlib.closing(KernelTests())))
