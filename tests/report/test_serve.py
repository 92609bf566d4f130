import functools
import http.client
import http.server
import json
import signal
import subprocess
import threading
from urllib.parse import urlsplit

import pytest

from neurons.errors import UserError
from neurons.report.choice import Wanted
from neurons.report.follower import Follower
from neurons.report.live import Live
from neurons.report.server import serving
from tests.commands.cli import GAUNTLET
from tests.report import runs


def get(url, path="/", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request("GET", path, headers={name.replace("_", "-"): v for name, v in headers.items()})
    with connection.getresponse() as answer:
        return answer.status, answer.getheader("ETag"), answer.read()


def watching(wanted):
    pages = []
    live = Live(Follower(wanted), lambda content: pages.append(json.loads(content)), print)

    def refresh():
        live.refresh()
        return pages[-1]

    return refresh, pages


def test_it_answers_only_on_loopback_and_by_its_own_name():
    with serving(0, '"secret"') as server:
        assert server.socket.getsockname()[0] == "127.0.0.1"
        assert get(server.url, Host="localhost:9")[0] == 200
        for host in "evil.test", "localhost.evil.test", "127.0.0.1@evil.test", "":
            status, _, body = get(server.url, "/content.json", Host=host)
            assert status == 403 and b"secret" not in body
        assert get(server.url, "/../tip.json")[0] == 404
        with pytest.raises(UserError, match="another --port"), serving(server.server_address[1], "0"):
            pass


def test_content_is_sent_only_when_it_is_new():
    with serving(0, "1") as server:
        _, tag, _ = get(server.url, "/content.json")
        assert get(server.url, "/content.json", If_None_Match=tag)[0] == 304
        server.publish("2")
        assert get(server.url, "/content.json", If_None_Match=tag)[::2] == (200, b"2")


def test_it_waits_for_records_and_reads_each_once(tmp_path):
    refresh, pages = watching(Wanted(str(tmp_path)))
    assert "no records" in refresh()["status"]
    runs.rewritten(tmp_path, windows=2)
    assert refresh()["run"]["windows"] == 2
    refresh()
    assert len(pages) == 2

    runs.rewritten(tmp_path, windows=3)
    runs.record_file(tmp_path, 2).unlink()
    assert "window 2: its record is missing" in refresh()["alert"]

    runs.rewritten(tmp_path)
    runs.damage(tmp_path, 0)
    page = refresh()
    assert (page["run"]["windows"], page["alert"], page["status"]) == (5, None, None)


class Bucket(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403) if self.server.refusing else super().do_GET()


def test_it_outlasts_a_bucket_that_fails(tmp_path):
    run = runs.records(runs.GOLDEN / "hardened")[0].run[:16]
    folder = runs.rewritten(tmp_path / "runs" / run, windows=2)
    handler = functools.partial(Bucket, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as bucket:
        bucket.refusing = False
        threading.Thread(target=bucket.serve_forever, args=(0.05,), daemon=True).start()
        refresh, _ = watching(Wanted(f"http://127.0.0.1:{bucket.server_port}", run, local_buckets=True))
        assert refresh()["run"]["windows"] == 2
        runs.rewritten(folder)
        bucket.refusing = True
        page = refresh()
        assert page["run"]["windows"] == 2 and (page["status"] or page["alert"])
        bucket.refusing = False
        page = refresh()
        assert (page["run"]["windows"], page["alert"], page["status"]) == (5, None, None)
        bucket.shutdown()


def test_the_command_stops_cleanly(tmp_path):
    command = [GAUNTLET, "report", tmp_path, "--serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert b"connect-src 'self'" in get(json.loads(process.stdout.readline())["url"])[2]
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, "")
    assert "Stopped" in err and "Traceback" not in err
