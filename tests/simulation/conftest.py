from tests.nodes.conftest import log  # noqa: F401 - one thread, and no lines on the terminal
