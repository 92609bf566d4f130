import shutil
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from neurons.common.errors import Outage
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Link, Tip
from neurons.records import reader, sources
from neurons.records.sources import FolderReader, find
from neurons.records.verified import VerifiedRecords
from neurons.records.verifier import Mismatch
from neurons.storage import StoreError
from neurons.storage.http_store import HttpStore
from neurons.storage.s3 import S3Store
from scripts import bench_replay
from tests.cli.test_replay import GOLDEN
from tests.replay.tools import LAST, Run, changed, shares


def windows(records):
    return [record.window for record, _ in records.advance()]


def test_verified_records_follow_a_live_run_through_an_amendment(amended, copy, tmp_path):
    run, whole = copy(amended), Run(amended).folder
    for name in "amendments.json", *(f"records/{window:08d}.json" for window in range(2, LAST + 1)):
        (run.folder / name).unlink()
    tip = read_signed(Tip, (whole / "tip.json").read_bytes()).doc
    early = changed(tip, records=2, last=amended.record(2).previous)
    (run.folder / "tip.json").write_bytes(sign(early, amended.key("v")).data)
    (source,) = find(str(run.buckets), run=amended.run.id)
    records = VerifiedRecords(source)
    assert [record.window for record, _ in islice(records.advance(), 1)] == [0]
    assert (windows(records), windows(records)) == ([1], [])
    shutil.copytree(whole, run.folder, dirs_exist_ok=True)
    assert windows(records) == [2, 3, LAST]
    assert records.verifier.payout.weights == amended.record(LAST).weights


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    return bench_replay.write(tmp_path_factory.mktemp("synthetic"), 20, 16, scored=4)


def test_the_records_before_a_damaged_one_are_folded(synthetic, tmp_path):
    folder = shutil.copytree(synthetic, tmp_path / "run")
    (folder / "records" / "00000012.json").write_text("{")
    records = VerifiedRecords(FolderReader(folder))
    with pytest.raises(Mismatch, match="window 12: its record was changed"):
        windows(records)
    assert records.verifier.count == 12


def test_the_synthetic_records_hold_and_vary(synthetic):
    records = [record for record, _ in VerifiedRecords(FolderReader(synthetic)).advance()]
    assert len({entry.verdict.code for record in records for entry in record.evidence.entries}) > 5
    assert records[-1].weights
    assert records[-1].evidence.audits.results


@pytest.fixture(scope="module")
def settings(minio):
    return {"public": minio.bucket("public"), "private": minio.bucket("private", public=False)}


def upload(settings, prefix, folder, run):
    with closing(S3Store(replace(settings, prefix=prefix), local=True)) as store:
        files = [path for path in folder.rglob("*") if path.is_file()]
        store.map(
            lambda path: store.write(f"runs/{run[:16]}/{path.relative_to(folder)}", path.read_bytes()), files
        )
        return store.address


@pytest.fixture(scope="module")
def address(v2, settings):
    return upload(settings["private"], "v", Run(v2).folder, v2.run.id)


def test_a_bucket_replays_as_its_folder_does_and_its_key_is_not_shown(v2, address, settings, replay):
    by_flag = replay.json(address, "--run", v2.run.id, "--local-buckets", "--policy", "paper")
    assert shares(by_flag) == shares(replay.json(v2.buckets, "--policy", "paper"))
    printed = replay(f"{address}/runs/{v2.run.id[:16]}/", "--local-buckets", "--json")
    assert f'"windows": {LAST + 1}' in printed
    for options, words in (
        ([address, "--local-buckets"], "add --run ID"),
        ([address, "--run", v2.run.id], "add --local-buckets"),
        ([address, "--run", "0" * 16, "--local-buckets"], "there are no records at"),
        ([f"{address}/runs/{'0' * 16}", "--run", v2.run.id], "not of run"),
        ([address.partition("://")[2]], "write it as"),
    ):
        printed += (message := replay(*options, code=2))
        assert words in message
    assert settings["private"].read_key_id not in printed
    assert settings["private"].read_secret not in printed


def test_a_bucket_is_recomputed_with_the_owners(v2, address, settings, replay, monkeypatch):
    owner = upload(settings["public"], "owner", Run(v2).of("owner"), v2.run.id)
    options = address, "--run", v2.run.id, "--local-buckets", "--recompute", "--to-window", 1
    assert "--data-from" in replay(*options, code=2)
    assert replay.json(*options, "--data-from", owner)["recompute"]["windows"] == 2

    def read(self, address, key, real=HttpStore.read, **options):
        if "/mirror/" in key:
            raise StoreError("injected")
        return real(self, address, key, **options)

    monkeypatch.setattr(HttpStore, "read", read)
    assert replay(*options, "--data-from", owner, code=1) == "Error: injected\n"


def test_a_bucket_that_refuses_is_an_outage(v2, address, settings):
    wrong = address.replace(settings["private"].read_secret, "wrong")
    with pytest.raises(Outage, match="403"):
        find(wrong, run=v2.run.id, local_buckets=True)


@pytest.mark.parametrize("search", [1, 256])
def test_a_missed_window_is_passed_but_a_missing_record_is_not(settings, tmp_path, monkeypatch, search):
    monkeypatch.setattr(reader, "BATCH", 1)
    monkeypatch.setattr(sources, "LONGEST_SEARCH", search)
    folder, run = (
        shutil.copytree(GOLDEN, tmp_path / "run"),
        VerifiedRecords(FolderReader(GOLDEN)).verifier.run,
    )
    whole = upload(settings["public"], f"whole{search}", folder, run)
    assert windows(VerifiedRecords(*find(whole, run=run, local_buckets=True))) == [0, 1, 2, 4, 5]
    (folder / "records" / "00000001.json").unlink()
    holed = upload(settings["public"], f"holed{search}", folder, run)
    with pytest.raises(Mismatch, match="window 1: its record is missing"):
        windows(VerifiedRecords(*find(holed, run=run, local_buckets=True)))


def test_a_tip_that_names_a_far_window_ends_the_search(v2, settings, tmp_path):
    folder = shutil.copytree(Run(v2).folder, tmp_path / "run", ignore=shutil.ignore_patterns("mirror"))
    tip = changed(VerifiedRecords(FolderReader(folder)).tip, last=Link(window=2**63 - 1, digest="0" * 64))
    (folder / "tip.json").write_bytes(sign(tip, v2.key("v")).data)
    far = upload(settings["public"], "far", folder, v2.run.id)
    with pytest.raises(Mismatch, match="missing"):
        windows(VerifiedRecords(*find(far, run=v2.run.id, local_buckets=True)))
