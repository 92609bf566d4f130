import pytest

from neurons.corpus.text import read_corpus
from neurons.training.devices import CPU
from scripts.experiments.data import Data
from scripts.experiments.network import Network
from tests.experiments.tiny import TINY


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text("".join(read_corpus(None, 60_000).texts), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def data(book):
    return Data.open(book, TINY)


@pytest.fixture(scope="session")
def network():
    return Network(TINY, CPU)
