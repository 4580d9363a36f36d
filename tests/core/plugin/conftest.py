from tests.ci.support import project  # noqa: F401
