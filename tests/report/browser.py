"""Headless Chromium, driven by its DevTools protocol over a pipe."""

import base64
import json
import os
import select
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

PATIENCE_S = 60
DESKTOP, PHONE = (1280, 900), (390, 844)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --remote-debugging-pipe "
    "--hide-scrollbars"
)
KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "Home": 36, "ArrowRight": 39, "ArrowDown": 40}


def program():
    names = os.environ.get("GAUNTLET_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    reason = "Chromium is not on the PATH; install it, or name it in GAUNTLET_CHROMIUM"
    if os.environ.get("GAUNTLET_REQUIRE_SERVERS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextmanager
def chromium(profile):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    # It reads descriptor 3 and writes descriptor 4.
    piped = ["sh", "-c", 'exec "$0" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', program()]
    command = [*piped, *FLAGS.split(), *as_root, f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


class Browser:
    def __init__(self, process):
        self.process = process
        self.unread = b""
        self.count = 0
        self.session = None
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)["sessionId"]
        for domain in "Page", "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self.count += 1
        session = {"sessionId": self.session} if self.session else {}
        message = {"id": self.count, "method": method, "params": params, **session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self.count:
            self.events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], "Chromium does not answer"
            more = self.process.stdout.read(2**20)
            assert more, "Chromium has ended"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def open(self, url, size=DESKTOP, scheme="light", scale=1):
        self.call("Page.navigate", url="about:blank")
        self.until("location.href === 'about:blank'")
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": size == PHONE}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        self.call("Emulation.setTouchEmulationEnabled", enabled=size == PHONE)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=url)
        self.until("location.href !== 'about:blank' && document.readyState === 'complete'")
        return self

    def ask(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, (answer, self.errors())
        return answer["result"].get("value")

    def until(self, expression):
        deadline = time.monotonic() + PATIENCE_S
        while not self.ask(f"Boolean({expression})"):
            assert time.monotonic() < deadline, (expression, self.errors())
            time.sleep(0.02)

    def text(self, selector):
        return self.ask(f"document.querySelector({selector!r})?.innerText")

    def shows(self, selector, text):
        self.until(f"document.querySelector({selector!r})?.innerText.includes({text!r})")

    def press(self, *keys):
        for key in keys:
            typed = {
                "key": key,
                "windowsVirtualKeyCode": KEY_CODES[key],
                "text": "\r" if key == "Enter" else "",
            }
            self.call("Input.dispatchKeyEvent", type="keyDown", **typed)
            self.call("Input.dispatchKeyEvent", type="keyUp", **typed)

    def tap(self, selector, across=0.5, down=0.5):
        node = f"document.querySelector({selector!r})"
        self.ask(f"{node}.scrollIntoView({{block: 'center'}})")
        box = self.ask(f"{node}.getBoundingClientRect().toJSON()")
        point = {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[point])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def screenshot(self, path, height=None):
        width, whole = self.ask("[innerWidth, document.documentElement.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height or whole, "scale": 1}
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))

    def errors(self):
        kinds = {"Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"}
        return [event["params"] for event in self.events if event.get("method") in kinds]

    def requests(self):
        sent = (event for event in self.events if event.get("method") == "Network.requestWillBeSent")
        return [url for event in sent if not (url := event["params"]["request"]["url"]).startswith("data:")]
