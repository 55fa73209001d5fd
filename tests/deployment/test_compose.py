"""Holds the files in docker/ to their promises and to the server's settings. It needs no Docker."""

import re

import pytest
import yaml
from tests.servers import ROOT

from abreast_server.http.access import is_loopback
from abreast_server.http.api import PUBLIC_PATHS
from abreast_server.settings import Settings

DOCKER = ROOT / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"\b([A-Z_]+)=(\S+)", DOCKERFILE))


def load(name):
    """With each variable's default filled in. Every scalar is text."""
    return yaml.load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (DOCKER / name).read_text()), yaml.BaseLoader)


COMPOSE = load("compose.yaml")
SERVER, PROMETHEUS = COMPOSE["services"]["abreast"], COMPOSE["services"]["prometheus"]


@pytest.fixture
def settings(monkeypatch):
    """What the server in the container would read."""
    for name, value in SERVER["environment"].items():
        assert name.removeprefix("ABREAST_").lower() in Settings.model_fields
        monkeypatch.setenv(name, value)
    return Settings()


def test_the_key_is_required_and_has_no_default():
    assert SERVER["environment"]["ABREAST_API_KEY"].startswith("${ABREAST_API_KEY:?")
    assert "ABREAST_API_KEY" not in DOCKERFILE


def test_ports_are_published_on_loopback(settings):
    for service in COMPOSE["services"].values():
        assert all(is_loopback(port.split(":")[0]) for port in service["ports"])
    assert SERVER["ports"][0].endswith(f":{settings.port}")
    assert not is_loopback(settings.host)  # a published port cannot reach the container's own loopback


def test_the_grace_period_is_longer_than_the_drain(settings):
    assert re.fullmatch(r"(\d+s)+", SERVER["stop_grace_period"])
    assert sum(map(int, re.findall(r"\d+", SERVER["stop_grace_period"]))) > settings.drain_seconds
    assert settings.drain_seconds == Settings.model_fields["drain_seconds"].default


def test_the_health_check_asks_for_readiness_without_a_key(settings):
    path = SERVER["healthcheck"]["test"][-1].removeprefix(f"http://127.0.0.1:{settings.port}")
    assert path == "/health/ready"
    assert path in PUBLIC_PATHS


def test_the_server_is_supervised_and_unprivileged():
    assert (SERVER["restart"], SERVER["init"], SERVER["cap_drop"]) == ("unless-stopped", "true", ["ALL"])
    assert SERVER["shm_size"].endswith("gb")
    assert int(re.findall(r"^USER (\d+)$", DOCKERFILE, re.MULTILINE)[-1]) != 0


def test_every_gpu_is_reserved_and_required_except_in_the_cpu_variant(settings):
    devices = SERVER["deploy"]["resources"]["reservations"]["devices"]
    assert devices == [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]
    assert settings.device == "cuda"
    cpu = load("compose.cpu.yaml")["services"]["abreast"]
    assert (cpu["deploy"], cpu["environment"]) == ("null", {"ABREAST_DEVICE": "cpu"})
    assert cpu["image"] != SERVER["image"]


@pytest.mark.parametrize("variable", ["ABREAST_CACHE_DIR", "HF_HOME", "TORCH_HOME"])
def test_caches_are_on_volumes(variable):
    mounts = dict(volume.split(":") for volume in SERVER["volumes"] if isinstance(volume, str))
    assert mounts.keys() <= COMPOSE["volumes"].keys()
    assert IMAGE_VARIABLES[variable].startswith(tuple(mounts.values()))


def test_the_default_app_is_the_embedding_example():
    app = SERVER["volumes"][0]
    assert SERVER["command"] == ["serve", f"{app['target']}/embed.py"]
    assert (DOCKER / app["source"] / "embed.py").is_file()
    assert app["read_only"] == "true"


def test_prometheus_is_optional_and_scrapes_the_server_with_its_key(settings):
    (scrape,) = load("prometheus.yaml")["scrape_configs"]
    (secret,) = PROMETHEUS["secrets"]
    assert PROMETHEUS["profiles"] == ["prometheus"]
    assert scrape["static_configs"] == [{"targets": [f"abreast:{settings.port}"]}]
    assert scrape["authorization"] == {"credentials_file": f"/run/secrets/{secret}"}
    assert COMPOSE["secrets"][secret] == {"environment": "ABREAST_API_KEY"}


def test_the_docs_list_every_variable():
    manual = (ROOT / "docs/deploying.md").read_text()
    used = {name for file in DOCKER.glob("compose*") for name in re.findall(r"\$\{(\w+)", file.read_text())}
    assert used == set(re.findall(r"^\| `(ABREAST_\w+)`", manual, re.MULTILINE))
