from tests.browser import browser, show  # noqa: F401
from tests.ci.support import project  # noqa: F401
