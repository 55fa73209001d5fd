"""Installs Abreast into clean environments, and runs the README's examples. Run by `make install-check`."""

import json
import re
import shlex
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from tests.client.test_docs import blocks
from tests.deployment.containers import output
from tests.servers import ROOT, environment, running

pytestmark = pytest.mark.timeout(1800)

JOB, APP, *_ = [code for language, code in blocks("README.md") if language == "python"]
CURL = re.search(r"(?m)^curl .*", (ROOT / "README.md").read_text()).group()


def wheel(folder):
    output(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("abreast-*.whl"))


def git_url(folder):
    """So it holds what is committed."""
    return f"git+{ROOT.as_uri()}"


@pytest.fixture
def folder(monkeypatch):
    """Not tmp_path, which pytest keeps: an environment with torch can take gigabytes."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_runs_after_installing(source, folder):
    output(sys.executable, "-m", "venv", folder / "venv")
    python, abreast = folder / "venv/bin/python", folder / "venv/bin/abreast"
    # This torch is probably in pip's cache already. All else is as new as pyproject.toml allows.
    torch = f"torch=={version('torch').partition('+')[0]}"
    output(python, "-m", "pip", "install", "--quiet", "--no-compile", source(folder), torch)
    typed = {marker.parent.name for marker in folder.glob("venv/lib/*/site-packages/abreast*/py.typed")}
    assert typed == {"abreast", "abreast_engine", "abreast_server"}

    def run_job(**variables):
        check = "torch.testing.assert_close(results, [pool(tokens) for tokens in sequences])"
        (folder / "job.py").write_text(JOB + check)
        output(python, "job.py", cwd=folder, env=environment(**variables))

    run_job()
    (folder / "app.py").write_text(APP)
    with running([abreast, "serve", folder / "app.py", "--port", "0"], r"Ready\.") as server:
        run_job(ABREAST_URL=server.url)
        assert server.metric("abreast_batch_size_sum", function="(submitted)") > 0
        reply = output(*shlex.split(CURL.replace("http://127.0.0.1:8000", server.url)))
        assert sum(json.loads(reply)["result"]) == pytest.approx(1)
