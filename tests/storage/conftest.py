import contextlib
import uuid
from dataclasses import replace

import pytest

from neurons.storage import deadline
from neurons.storage.http_store import HttpStore
from neurons.storage.s3 import S3Store
from tests.storage.hosts import Host


@pytest.fixture(scope="module")
def public(minio):
    return minio.bucket("public")


@pytest.fixture(scope="module")
def private(minio):
    return minio.bucket("private", public=False)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(deadline, "FIRST_PAUSE_S", 0.001)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def connect(closing):
    """A store under a prefix of its own."""
    return lambda settings, **changes: closing(
        S3Store(replace(settings, **{"prefix": uuid.uuid4().hex[:8], **changes}), local=True)
    )


@pytest.fixture
def host(closing):
    return lambda script, **options: closing(Host(script, **options))


@pytest.fixture
def reader(closing):
    return closing(HttpStore(local=True))
