"""The parts of `gauntlet localnet --like`. Its share of time computing is a benchmark, and no test."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from gauntlet.policies import DEFAULT
from neurons.corpus.text import read_corpus
from neurons.protocol.uploads import PREFIX_BYTES
from neurons.sandbox.localnet import slow_links
from neurons.sandbox.localnet.network import LocalnetConfig
from neurons.sandbox.localnet.slow_links import Lane, Link, SlowLinks
from neurons.sandbox.localnet.stand_in import StandIn
from neurons.storage.s3 import S3Store


def test_only_updates_and_data_wait_for_the_link_and_all_arrive_whole(minio, monkeypatch):
    slept = []

    def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(slow_links, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=sleep))
    link, data = Link(up=Lane(3.0), down=Lane(5.0, data_byte_s=0.01)), bytes(range(256)) * 40
    with SlowLinks(minio.endpoint, lambda port: link) as links:
        settings = minio.bucket(f"slow-{time.time_ns()}", public=False, proxy=links.endpoint)
        with closing(S3Store(settings, local=True)) as store:

            def seconds_to_read(key, limit):
                before = sum(slept)
                assert store.read(store.address, key, limit=limit, timeout_s=30) == data[:limit]
                return round(sum(slept) - before, 6)

            for key in "a.upload", "a.shard", "a.json":
                store.write(key, data)
            assert sum(slept) == pytest.approx(3.0)
            assert seconds_to_read("a.upload", len(data)) == 5.0
            assert seconds_to_read("a.upload", PREFIX_BYTES) == seconds_to_read("a.json", len(data)) == 0
            assert seconds_to_read("a.shard", 700) == 7.0
            assert store.read(store.address, "absent.upload", limit=10, timeout_s=30) is None
            assert store.sizes("a.") == dict.fromkeys(["a.json", "a.shard", "a.upload"], len(data))


def test_a_stand_in_for_8b_has_its_window_and_its_transfers_in_blocks():
    stand_in = StandIn.of("8b")
    config = LocalnetConfig(
        windows=4,
        seed=0,
        strategies=["honest"],
        validators=1,
        policy=DEFAULT,
        block_time_s=0.5,
        stand_in=stand_in,
    )
    planned = config.plan(read_corpus(None, 4_000_000))
    assert (planned.phases.window_blocks, planned.config.inner.steps) == (150, 30)
    assert config.limits.finality_blocks == 3
    # An update of 159 MB takes 0.21 blocks at 500 Mbps. Two stand for the twenty that are gathered.
    miner, validator = (stand_in.link(role, planned, 2, 0.5) for role in ("miner", "validator"))
    assert (miner.up.update_s, miner.down.update_s) == pytest.approx((0.106, 1.06), rel=0.01)
    assert (validator.up.update_s, validator.down.update_s) == pytest.approx((0.106, 0.106), rel=0.01)
