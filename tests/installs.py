"""Other people's programs, each installed once into pytest's cache and kept out of ctxlab's environment."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path
from zlib import crc32

CLIENTS = Path(__file__).parent / "clients"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout[-3_000:] + result.stderr[-3_000:]
    return result.stdout


def installed(config, pins, install):
    """A folder in pytest's cache, filled once for each set of pins."""
    folder = config.cache.mkdir(f"clients-{crc32(f'{sys.version} {pins}'.encode()):08x}")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several workers may want it at once.
        if not (folder / "done").exists():
            install(folder)
            (folder / "done").touch()
    return folder


def python_environment(config, requirements):
    """A virtual environment with exactly what this file of tests/clients pins."""

    def install(folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        run(*pip, "install", "--no-compile", "--no-deps", "-r", CLIENTS / requirements)

    return installed(config, (CLIENTS / requirements).read_text(), install)


def node_command(config, script, *packages):
    """How to run a script of tests/clients beside these packages from npm."""

    def install(folder):
        run("npm", "install", "--prefix", folder, "--no-audit", "--no-fund", "--ignore-scripts", *packages)

    assert shutil.which("node"), "needs node and npm"
    folder = installed(config, " ".join(packages), install)
    return [shutil.which("node"), shutil.copy(CLIENTS / script, folder)]
