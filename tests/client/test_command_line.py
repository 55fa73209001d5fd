import json
import signal
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tests.oracle import assert_same, loop
from tests.server.apps import everyday as app
from tests.servers import serve, wait_until
from typer.testing import CliRunner

from abreast_server.cli import cli

ABREAST = [sys.executable, "-m", "abreast_server"]
APP = """
import torch
from abreast_server import Service
service = Service()
service.function(example=torch.zeros(1), name="step", tier={tier!r})(lambda x: x + {step})
"""


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(name, source, *flags, output="out.jsonl"):
        arguments = ["run", name, source, "-o", output, "--url", server.url, *flags]
        return CliRunner().invoke(cli, arguments, catch_exceptions=False)

    return invoke


def records():
    with open("out.jsonl") as file:
        found = list(map(json.loads, file))
    assert [each["index"] for each in found] == list(range(len(found)))
    return found


def results():
    return [each["result"] for each in records()]


def test_json_lines_as_people_save_them(run, tmp_path):
    lines = [
        b'{"text": "one", "id": 1}',
        b"",
        b'"two"',
        b" ",
        b"{oops",
        b'{"txt": 1}',
        b'"caf\xe9"',
        b'""',
        b'"end"',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    done = run("embed", "in.jsonl")
    assert done.exit_code == 1
    by_line = {each["line"]: each for each in records()}
    for line, text in {1: "one", 3: "two", 9: "end"}.items():
        assert_same(torch.tensor(by_line[line]["result"]), app.embed(app.letters(text)))
    for line, cause in {5: "not JSON", 6: "['text']", 7: "UTF-8", 8: "no letters"}.items():
        assert cause in by_line[line]["error"]["message"]
        assert f"line {line}: " in done.stderr


def test_npy_files(run):
    xs = torch.randn(2500, 4)
    np.save("in.npy", np.asfortranarray(xs.double().numpy()))
    assert run("classify", "in.npy").exit_code == 0
    assert_same(torch.tensor(results()), torch.stack(loop(app.classify, xs)))
    np.save("in.npy", ["one", "three"])
    assert run("embed", "in.npy", "--overwrite").exit_code == 0
    assert_same(torch.tensor(results()[1]), app.embed(app.letters("three")))
    np.save("in.npy", np.array([([3], 2.0)], [("ids", "i4", 1), ("scale", "f8")]))
    assert run("look_up", "in.npy", "--overwrite").exit_code == 0
    assert_same(torch.tensor(results()[0]["rows"]), app.table[[3]] * 2)


def test_safetensors_files(run):
    ids, scales = torch.randint(128, (50, 3)), torch.rand(50).bfloat16()
    save_file({"scale": scales, "ids": ids}, "in.safetensors")
    assert run("look_up", "in.safetensors").exit_code == 0
    assert_same(torch.tensor([each["rows"] for each in results()]), app.table[ids] * scales[:, None, None])
    save_file({"any name": torch.tensor([[1.0], [-1.0]])}, "in.safetensors")
    assert run("logarithm", "in.safetensors", "--overwrite").exit_code == 0
    assert results() == [[0], ["NaN"]]


def test_a_folder_gives_each_files_bytes(run, tmp_path):
    (tmp_path / "inner").mkdir()
    for name, data in {"b": b"\2\3", "inner/a": b"\7", ".hidden": b"\1"}.items():
        (tmp_path / name).write_bytes(data)
    assert run("byte_sum", ".").exit_code == 0
    assert [(each["file"], each["result"]) for each in records()] == [("b", 5), ("inner/a", 7)]


def test_a_folders_links_are_followed_once_and_a_broken_one_is_reported(run, tmp_path):
    for folder in ("photos", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a").write_bytes(b"\7")
    for link, target in {"broken": "gone", "circle": ".", "linked": "../elsewhere"}.items():
        (tmp_path / "photos" / link).symlink_to(target)
    assert run("byte_sum", "photos").exit_code == 1
    assert [(each["file"], each.get("result")) for each in records()] == [("broken", None), ("linked/a", 7)]


@pytest.mark.parametrize(
    ("name", "source", "output", "cause"),
    [
        ("absent", "in.jsonl", "out.jsonl", "those served are: classify"),
        ("classify", "in.jsonl", "in.jsonl", "the output is the input"),
        ("classify", "in.jsonl", "out.npy", "name it out.jsonl"),
        ("classify", "in.csv", "out.jsonl", "must be a .jsonl"),
        ("classify", "in.npy", "out.jsonl", "cannot read in.npy"),
        ("classify", "appended.npy", "out.jsonl", "bytes follow its first array"),
        ("classify", "pickled.npy", "out.jsonl", "Python objects"),
        ("classify", "uneven.safetensors", "out.jsonl", "must name the parameters ['x']"),
        ("look_up", "uneven.safetensors", "out.jsonl", "the first dim counts examples"),
        ("classify", ".", "out.jsonl", "one bytes parameter"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_changes_nothing(run, tmp_path, name, source, output, cause):
    for file in ("in.jsonl", "in.csv", "in.npy", "out.jsonl"):
        (tmp_path / file).write_text("[1, 2, 3, 4]\n")
    with open("appended.npy", "wb") as appended:
        for _ in range(2):
            np.save(appended, np.ones((3, 4)))
    np.save("pickled.npy", np.array([{}]))
    save_file({"ids": torch.ones(2, 1), "scale": torch.ones(3)}, "uneven.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    done = run(name, source, "--overwrite", output=output)
    assert done.exit_code == 2
    assert cause in done.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_interrupted_run_resumes_and_nothing_is_overwritten(run, server, tmp_path):
    source, output, note = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.resume"))
    seconds = [n * 1e-7 for n in range(300)] + [1.0]
    source.write_text(text := "bad\n" + "\n".join(map(str, seconds)))
    with subprocess.Popen([*ABREAST, "run", "pause", source, "-o", output, "--url", server.url]) as process:
        while not (output.exists() and output.stat().st_size):
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        second = run("pause", "in.jsonl")
        process.kill()
    assert "another run is writing" in second.stderr
    partial, noted = output.read_bytes() + b'{"index":', note.read_text()
    output.write_bytes(partial)

    source.write_text(text + "\n0")
    assert "begun with other input" in run("pause", "in.jsonl").stderr
    source.write_text(text)
    assert "begun with another function" in run("classify", "in.jsonl").stderr
    note.write_text('{"format": 2}')
    assert "has format 2" in run("pause", "in.jsonl").stderr
    note.write_text(noted)
    assert output.read_bytes() == partial
    output.write_bytes(b"mine\n" + partial)
    assert "line 1 of out.jsonl has been changed" in run("pause", "in.jsonl").stderr
    output.write_bytes(partial)

    done = run("pause", "in.jsonl")
    assert "resuming after" in done.stderr
    assert "301 results and 1 errors" in done.stderr
    assert_same([each["result"] for each in records()[1:]], [-each for each in seconds], atol=0)
    assert not note.exists()
    assert "pass --overwrite" in run("pause", "in.jsonl").stderr
    assert len(records()) == 302


def test_explain(tmp_path):
    (file := tmp_path / "app.py").write_text(APP.format(step=1, tier="auto"))
    printed = subprocess.run([*ABREAST, "explain", file], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("step: tier plan")
    assert "app.py:5" in printed


def test_reload_follows_a_file_through_a_mistake(tmp_path):
    (file := tmp_path / "app.py").write_text(APP.format(step=1, tier="loop"))
    with serve(file, "--reload") as server:
        assert server.call("step", x=[1]).json() == {"result": [2]}
        file.write_text("raise KeyError('half written')")
        server.wait_for_log("cannot start")
        file.write_text(APP.format(step=10, tier="loop"))
        url = wait_until(lambda: server.wait_for_log(r"(?s)cannot start.*Docs are at (\S+)/docs"))[1]
        assert httpx.post(f"{url}/v1/functions/step", json={"x": [1]}, timeout=60).json() == {"result": [11]}
