from contextlib import ExitStack
from functools import partial

import pytest

from tests.chain.worlds import Embedded, Loopback


@pytest.fixture(autouse=True)
def sdk_environment(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "sdk"
    monkeypatch.setenv("BITTENSOR_RUNTIME_CACHE_DIR", str(folder))
    monkeypatch.setenv("BTCLI_TOKEN_SYMBOLS_CACHE", str(folder / "symbols.json"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=[Embedded, Loopback], ids=["embedded", "sdk"])
def subnet(request, stack):
    return partial(request.param, stack)


@pytest.fixture
def loopback(stack):
    return partial(Loopback, stack)
