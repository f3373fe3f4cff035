"""Starts `ctxlab lab` on loopback, as a user would."""

import json
import re
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Lab:
    address: str
    token: str
    folder: Path | None = None

    def url(self, path):
        return f"{self.address}/{path}?token={self.token}"

    def get(self, path):
        with _DIRECT.open(self.url(path)) as response:
            return json.load(response)

    def answers(self):
        try:
            return bool(self.get("api/status"))
        except OSError:
            return False


@contextmanager
def serving(ctxlab, folder):
    log = folder.with_suffix(".log")
    command = [*ctxlab, "lab", folder, "--no-browser", "--expose-app-in-browser"]
    # The news feed is the one thing that JupyterLab would fetch from outside.
    command += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 180
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)/\S*token=(\w+)", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            lab = Lab(*found.groups(), folder)
            while not lab.answers():  # Jupyter prints its address a moment before it listens.
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield lab
        finally:
            process.terminate()
