"""Start-up of `ctxlab hook`, and the output filter's speed and memory as the log grows.

python benchmarks/hook.py [LARGEST_LOG_IN_MB]
"""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from ctxlab.agent import hook

HOOK = [str(Path(sysconfig.get_path("scripts"), "ctxlab")), "hook"]
LINES = {
    "passing lines": "tests/test_orders.py::test_total[1234] PASSED                       [ 50%]\\n",
    "failing lines": "E       AssertionError: assert 1234 == 1235\\n",
    "one endless line": ".",
}


def start_up() -> None:
    def event(command: str) -> bytes:
        return json.dumps({"tool_name": "Bash", "tool_input": {"command": command}}).encode()

    cases = {
        "bare Python": ([sys.executable, "-c", ""], b""),
        "hook, left alone": (HOOK, event("ls")),
        "hook, rewritten": (HOOK, event("pytest -q")),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(21):
        for name, (command, data) in cases.items():
            began = time.perf_counter()
            subprocess.run(command, input=data, capture_output=True, check=True)
            seconds[name].append(time.perf_counter() - began)
    bare = statistics.median(seconds["bare Python"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:18} {median * 1000:5.0f} ms  {median / bare:.1f}x bare Python")


def filtered(line: str, megabytes: int) -> tuple[float, int]:
    """Seconds for a rewritten command that prints this much, and its largest process in kilobytes."""
    with tempfile.TemporaryDirectory() as folder:
        fake = Path(folder, "pytest.py")
        fake.write_text(
            f"import sys\npiece = b'{line}' * (100_000 // len('{line}'))\n"
            f"for _ in range({megabytes * 10}): sys.stdout.buffer.write(piece)\nsys.exit(3)"
        )
        command = hook.rewrite(f"'{sys.executable}' -S -m pytest")
        assert command
        began = time.perf_counter()
        process = subprocess.Popen(
            ["bash", "-c", command], cwd=folder, env={"TMPDIR": folder}, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(status) == 3
        return time.perf_counter() - began, usage.ru_maxrss // (1024 if sys.platform == "darwin" else 1)


if __name__ == "__main__":
    largest = int(sys.argv[1]) if sys.argv[1:] else 1_000
    start_up()
    for name, line in LINES.items():
        _, small = filtered(line, 1)
        seconds, large = filtered(line, largest)
        print(
            f"{name:18} {largest} MB at {largest / seconds:4.0f} MB/s, "
            f"peak {large / 1024:.0f} MB, {large / small:.2f}x the memory of a 1 MB log"
        )
