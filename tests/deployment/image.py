"""Builds the Dockerfile, and starts it as the Compose files say to. Run by `make image-check`."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from tests.deployment.containers import Container, output
from tests.servers import ROOT, children, environment, running

from abreast import submit

pytestmark = pytest.mark.timeout(3600)

KEY = secrets.token_hex(16)
GPU, CPU = ["compose.yaml"], ["compose.yaml", "compose.cpu.yaml"]


def resolved(files, *options, **variables):
    """The services, as Compose understands them."""
    command = [*shlex.split(os.environ["COMPOSE"]), *(f"--file=docker/{file}" for file in files), *options]
    env = environment(**{"ABREAST_API_KEY": KEY} | variables)
    return json.loads(output(*command, "config", "--format=json", cwd=ROOT, env=env))["services"]


@pytest.fixture(scope="module")
def container():
    with tempfile.TemporaryDirectory() as storage:
        yield Container(storage, os.environ["BASE_FOLDER"], ROOT / "docker/Dockerfile")


def start_command(container, service, **variables):
    # The container has no network of its own, so it takes a free port on loopback.
    variables = service["environment"] | {"ABREAST_HOST": "127.0.0.1", "ABREAST_PORT": "0"} | variables
    folders = {each["source"]: each["target"] for each in service["volumes"] if each["type"] == "bind"}
    entrypoint = container.inspect("{{index .OCIv1.Config.Entrypoint 0}}")
    return container.command([entrypoint, *service["command"]], variables, folders)


def server_process(pid):
    """The first descendant that is not buildah."""
    while Path(f"/proc/{pid}/comm").read_text().strip() != "abreast":
        (pid,) = children(pid)
    return pid


def test_compose_resolves_each_variant():
    assert resolved(GPU).keys() == {"abreast"}
    assert resolved(GPU)["abreast"]["deploy"]["resources"]["reservations"]["devices"]
    assert "deploy" not in resolved(CPU)["abreast"]
    assert resolved(GPU, "--profile=prometheus").keys() == {"abreast", "prometheus"}


def test_compose_refuses_to_start_without_a_key():
    with pytest.raises(subprocess.CalledProcessError):
        resolved(GPU, ABREAST_API_KEY="")


def test_compose_follows_its_variables(tmp_path):
    variables = {"APP_DIR": str(tmp_path), "APP": "a.py", "PUBLISH": "[::1]:81", "DRAIN_SECONDS": "100"}
    service = resolved(GPU, **{f"ABREAST_{name}": value for name, value in variables.items()})["abreast"]
    assert (service["volumes"][0]["source"], service["command"][-1]) == (str(tmp_path), "/app/a.py")
    assert (service["ports"][0]["host_ip"], service["ports"][0]["published"]) == ("::1", "81")
    assert service["stop_grace_period"] == "1m55s"


def test_the_gpu_variant_exits_without_a_gpu(container):
    command = start_command(container, resolved(GPU)["abreast"], CUDA_VISIBLE_DEVICES="")
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    assert "finds no GPU" in ended.stderr


def test_the_cpu_variant_serves_and_stops(container):
    service = resolved(CPU)["abreast"]
    with running(start_command(container, service), r"Ready\.", ABREAST_API_KEY=KEY) as server:
        pid = server_process(server.process.pid)
        assert Path(f"/proc/{pid}").stat().st_uid == 10001

        *probe, url = service["healthcheck"]["test"][1:]
        output(*container.command([*probe, url.replace("http://127.0.0.1:8000", server.url)]))
        assert server.call("embed", {"authorization": "Bearer wrong"}, text="hello").status_code == 401
        assert len(server.call("embed", text="hello").json()["result"]) == 384

        layer = torch.nn.Linear(8, 4)

        def pool(tokens):
            return layer(tokens).tanh().mean(0)

        sequences = [torch.randn(length, 8) for length in range(1, 200)]
        results = submit(pool, sequences, server.url, api_key=KEY).result(120)
        torch.testing.assert_close(results, [pool(tokens) for tokens in sequences])

        assert output(*container.command(["find", "/cache/models", "-name", "*.safetensors"]))

        os.kill(pid, signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_the_image_can_compile(container):
    script = (
        "import torch, abreast_engine\n"
        "abreast_engine.plan(lambda x: (x * x + x).sin().exp() + 1).warm(list(torch.randn(64, 8)))"
    )
    output(*container.command(["python", "-c", script]), timeout=300)
    assert output(*container.command(["find", "/cache/compiled", "-name", "stage.so"]))
