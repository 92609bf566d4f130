"""How ranks find each other, and what they say if they cannot. All are on loopback."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

from neurons.common.errors import Outage, UserError
from neurons.training.distributed.rendezvous import INTERFACE, rendezvous
from neurons.training.ranks import Ranks
from tests.distributed.start import free_port


@pytest.fixture(autouse=True)
def port(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port := free_port()))
    monkeypatch.setenv(INTERFACE, "")
    return port


def test_ranks_take_the_interface_by_which_they_reach_each_other():
    with ThreadPoolExecutor() as pool:
        stores = list(pool.map(rendezvous, [Ranks(1, 2), Ranks(0, 2)]))
    stores[0].set("word", "hello")
    assert stores[1].get("word") == b"hello"
    assert "127.0.0.1" in [entry.address for entry in psutil.net_if_addrs()[os.environ[INTERFACE]]]


def test_a_first_machine_that_does_not_answer_is_named(port, capfd):
    with socket.socket() as held:  # bound by us, and not listening
        held.bind(("127.0.0.1", port))
        with pytest.raises(Outage, match=rf"cannot be reached at 127.0.0.1:{port}.*--master-addr"):
            rendezvous(Ranks(1, 2), arrival_s=0.2)
    assert capfd.readouterr().err == ""


def test_ranks_that_do_not_arrive_are_named():
    with pytest.raises(Outage, match=r"have not arrived at .*: 1, 2; .*--nnodes"):
        rendezvous(Ranks(0, 3), arrival_s=0.2)


def test_a_port_that_is_taken_is_named(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(Outage, match="--master-port is free"):
        rendezvous(Ranks(0, 2), arrival_s=0.2)


def test_a_rank_that_arrives_but_never_connects_ends_the_wait_with_what_to_set(port):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rendezvous, Ranks(0, 2), connection_s=0.3)
        store = dist.PrefixStore("attempt 0", dist.TCPStore("127.0.0.1", port))
        store.set("address of rank 1", "127.0.0.1")
        with pytest.raises(Outage, match=f"cannot connect to the others.*set {INTERFACE}"):
            first.result()


def test_an_interface_that_does_not_exist_is_refused_with_those_that_do(monkeypatch):
    monkeypatch.setenv(INTERFACE, "nosuch0")
    with pytest.raises(UserError, match=f"names 'nosuch0'.*{next(iter(psutil.net_if_addrs()))}"):
        rendezvous(Ranks(0, 2))


def test_ranks_without_a_master_are_sent_to_torchrun(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR")
    with pytest.raises(UserError, match="start with torchrun"):
        rendezvous(Ranks(0, 2))
