import pytest
from loguru import logger


@pytest.fixture(autouse=True)
def log(threads):
    """The nodes' warnings. One thread, since the model is too small for more."""
    threads(1)
    lines = []
    logger.remove()
    logger.add(lines.append, level="WARNING", format="{message}")
    return lines
