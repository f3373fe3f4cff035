"""Each documented way to install works in a clean environment, outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from lab_server import serving

from ctxlab.commands.notebooks import shipped
from ctxlab.paths import PACKAGE

pytestmark = pytest.mark.system
CHECKOUT = PACKAGE.parent


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3_000:] + result.stderr[-3_000:]
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_pip(route, tmp_path):
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
    package = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+{CHECKOUT.as_uri()}"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    run(
        programs / "pip", "install", "--no-compile", "-c", CHECKOUT / "constraints.txt", package, cwd=tmp_path
    )

    lessons = [lesson.stem for lesson in shipped()] if route == "wheel" else ["02_context_rot"]
    run(programs / "ctxlab", "run", *lessons, cwd=tmp_path)
    assert sorted(page.stem for page in (tmp_path / "ctxlab-out").glob("*.html")) == lessons
    with serving([programs / "ctxlab"], tmp_path / "lessons") as lab:
        assert len(lab.get("api/contents")["content"]) == len(shipped())
        assert lab.get("api/kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0].startswith(
            str(programs)
        )


def test_conda(tmp_path):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    assert conda, "needs micromamba, mamba or conda"
    run("git", "clone", CHECKOUT, "clone", cwd=tmp_path)
    run(conda, "env", "create", "-y", "-p", tmp_path / "env", "-f", "environment.yml", cwd=tmp_path / "clone")
    shutil.rmtree(tmp_path / "clone")
    assert run(tmp_path / "env" / "bin" / "ctxlab", "run", "02_context_rot", cwd=tmp_path).startswith("ok")
