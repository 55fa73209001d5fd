"""Runs the examples of the README and of the users' pages, and the apps in examples/."""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tests.oracle import assert_same
from tests.servers import ROOT, serve

from abreast import submit

PAGES = ["README.md", "docs/client.md", "docs/command-line.md", "docs/protocol.md", "docs/open-inference.md"]
SET_UP = ("pip ", "make ", "docker ", "abreast serve")


def blocks(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", (ROOT / page).read_text())


@pytest.fixture(scope="module")
def readme_server(tmp_path_factory):
    (code,) = [code for _, code in blocks("README.md") if code.startswith("# app.py")]
    (file := tmp_path_factory.mktemp("readme") / "app.py").write_text(code)
    with serve(file, "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, readme_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"ABREAST_URL": readme_server.url}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    names, ran = {"__name__": "__main__"}, 0
    for number, (language, code) in enumerate(blocks(page)):
        code = code.replace("127.0.0.1:8000", readme_server.url.removeprefix("http://"))
        if language == "python":
            (file := tmp_path / f"block{number}.py").write_text(code)
            exec(compile(code, file, "exec"), names)
            ran += 1
        for line in code.splitlines() if language == "sh" else ():
            if not line.startswith(SET_UP):
                done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True, timeout=90)
                assert done.returncode == 0, done.stderr
                assert not line.startswith("curl") or "result" in json.loads(done.stdout)
                ran += 1
    assert ran


@contextlib.contextmanager
def example(name, monkeypatch):
    """A server of the app, and the app's module."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    with serve(ROOT / f"examples/{name}.py", "--threads", 1) as server:
        yield server, __import__(name)


def test_the_embedding_example(monkeypatch):
    texts = ["Short.", "A text of rather more words, with a café in it.", ""]
    with example("embed", monkeypatch) as (server, app), torch.no_grad():
        expected = [app.embed(app.tokenize(text)).numpy() for text in texts]
        assert_same(submit("embed", texts, server.url).result(), expected)


def test_the_classifying_example(monkeypatch, tmp_path):
    photo = io.BytesIO()
    Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50).save(photo, "JPEG")
    (tmp_path / "photo.jpg").write_bytes(photo.getvalue())
    with example("classify", monkeypatch) as (server, app), torch.no_grad():
        (line,) = re.findall("(?m)^curl .*", app.__doc__.replace("http://127.0.0.1:8000", server.url))
        printed = subprocess.run(shlex.split(line), cwd=tmp_path, capture_output=True, timeout=90).stdout
        expected = app.top_five(app.classify(app.decode(photo.getvalue())))
        assert_same(json.loads(printed)["result"], expected, rtol=1e-3)
        assert server.http.post("/v1/functions/classify", content=b"no photo").status_code == 422
