import pytest

from gpuemu_core.candidates.bench import Bench
from gpuemu_core.candidates.tasks import Settings, Source, Task
from gpuemu_core.store.failures import Store


@pytest.fixture(scope="session")
def judged(tmp_path_factory):
    """One warm bench for every test, so each also shows that the candidates before it did no harm."""
    with Bench(Store(tmp_path_factory.mktemp("store"))) as bench:
        yield lambda problem, candidate, **settings: bench.judge(
            Task(Source("problem.py", problem), Source("a.py", candidate), Settings(**settings))
        )
