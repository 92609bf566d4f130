"""The scale benchmarks at toy size. Their targets are for the real size, and are not checked here."""

import pytest

from gauntlet.evidence import Code
from scripts import bench_intake, bench_window, peak_memory


@pytest.mark.skipif(not peak_memory.available(), reason="needs Linux with glibc")
def test_the_window_benchmark_runs(tmp_path, capsys):
    figures = bench_window.measure("tiny", tmp_path)
    bench_window.show(figures)
    assert bench_window.PLANTED in capsys.readouterr().out
    assert figures.seconds["miner"]["compress"] > 0 < figures.seconds["validator"]["apply"]
    assert peak_memory.extra_bytes(lambda: b"x" * 2**26) == pytest.approx(2**26, rel=0.2)


def test_the_intake_benchmark_runs(minio, capsys):
    trial = bench_intake.UploadedWindow(minio, "tiny", 12, None, body_bytes=5000).fast_checks(
        3, block_time_s=0.25
    )
    bench_intake.show([trial])
    assert trial.right, capsys.readouterr().out
    assert trial.verdicts == {Code.OK: 7, Code.UNSERVED: 4, Code.OUT_OF_SYNC: 1}
