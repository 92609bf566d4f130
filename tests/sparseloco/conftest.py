import pytest

from sparseloco import backends


@pytest.fixture
def unchecked():
    """As if the Triton kernels had not been checked on any device."""
    backends.checked_triton.cache_clear()
    yield
    backends.checked_triton.cache_clear()
