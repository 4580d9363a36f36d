import importlib

import pytest

import gpuemu


@pytest.fixture(scope="session")
def workshop():
    """Built as a script would build it: at import, with gpuemu imported and no session open."""
    import torch

    if torch.cuda.is_available():
        with gpuemu.emulate():
            return importlib.import_module("tests.cuda.extensions.workshop")
    return importlib.import_module("tests.cuda.extensions.workshop")


@pytest.fixture
def extension(workshop):
    return workshop.extension


@pytest.fixture
def session():
    with gpuemu.emulate() as session:
        yield session
