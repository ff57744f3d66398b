"""Drives a headless Chromium through the DevTools protocol, over a pipe."""

import base64
import io
import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from PIL import Image

_TIMEOUT_S = 180
# These keep Chromium from contacting any host.
_FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe",
    "--window-size=1100,1000",
)  # fmt: skip


class Page:
    def __init__(self, connection):
        self._connection, self._buffer, self._session = connection, b"", {}
        self._message_id, self.events = 0, []
        target_id = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target_id, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def _receive_message(self):
        while b"\0" not in self._buffer:
            chunk = self._connection.recv(2**20)
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        text, _, self._buffer = self._buffer.partition(b"\0")
        if "method" in (message := json.loads(text)):
            self.events.append(message)
        return message

    def call(self, method, **parameters):
        self._message_id += 1
        request = {"id": self._message_id, "method": method, "params": parameters, **self._session}
        self._connection.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive_message()).get("id") != self._message_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def list_events(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def list_errors(self):
        """Return uncaught exceptions, and violations of the page's security policy."""
        entries = [event["entry"] for event in self.list_events("Log.entryAdded")]
        errors = [entry for entry in entries if entry["level"] == "error"]
        return errors + self.list_events("Runtime.exceptionThrown")

    def load(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.resolve().as_uri())
        while not self.list_events("Page.loadEventFired"):
            self._receive_message()

    def evaluate(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait_until(self, expression):
        self.evaluate(
            f"new Promise((resolve) => {{ const poll = () => ({expression}) ? resolve() : "
            "setTimeout(poll, 20); poll(); })"
        )

    def _scroll_to(self, selector):
        """Return the element's x, y, width and height in the window."""
        return self.evaluate(
            f"{{ const element = document.querySelector({json.dumps(selector)});"
            "element.scrollIntoView({block: 'center'});"
            "const box = element.getBoundingClientRect();"
            "[box.x, box.y, box.width, box.height] }"
        )

    def drag(self, selector, right_fraction, down_fraction):
        """Press at the element's centre, and release at an offset relative to its size."""
        x, y, width, height = self._scroll_to(selector)
        start = {"x": x + width / 2, "y": y + height / 2}
        end = {"x": start["x"] + right_fraction * width, "y": start["y"] + down_fraction * height}
        for kind, position in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.call(
                "Input.dispatchMouseEvent",
                type=f"mouse{kind}", button="left", clickCount=1, **position,
            )  # fmt: skip

    def click(self, selector):
        self.drag(selector, 0, 0)

    def read_canvas(self, selector):
        """Return (H, W, 3) pixels."""
        url = self.evaluate(f"document.querySelector({json.dumps(selector)}).toDataURL()")
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))[..., :3]

    def capture_png(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def print_pdf(self):
        """Print on A4."""
        reply = self.call("Page.printToPDF", paperWidth=8.27, paperHeight=11.69)
        return base64.b64decode(reply["data"])


@contextmanager
def open_browser():
    """Yield a `Page`, or skip the test if Chromium is not installed."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable or os.name != "posix":
        pytest.skip("needs chromium on PATH, on Linux or macOS")
    flags = [*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    connection, child_end = socket.socketpair()
    with TemporaryDirectory(ignore_cleanup_errors=True) as profile, connection:
        # Chromium reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", executable, *flags]
        with child_end:
            process = subprocess.Popen(
                [*command, f"--user-data-dir={profile}"], stdin=child_end, stderr=subprocess.DEVNULL
            )
        connection.settimeout(_TIMEOUT_S)
        try:
            yield Page(connection)
        finally:
            process.terminate()
            process.wait(_TIMEOUT_S)
