import ssl
import subprocess

import httpx
import pytest
import torch
from tests.servers import SERVE, environment, serve

from abreast import ServerError, submit
from abreast_server.http.access import Access
from abreast_server.replies import Refusal
from abreast_server.settings import Settings


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1234"}, 200),
        ({"host": "[::1]:1234", "origin": "http://[::1]:1234"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_reach_a_server_without_a_key(server, headers, status):
    assert server.call("classify", headers, x=[1, 2, 3, 4]).status_code == status
    assert server.http.get("/metrics", headers=headers).status_code == status


def test_an_allowed_host_admits_a_proxy_but_not_the_network(monkeypatch):
    monkeypatch.setenv("ABREAST_ALLOWED_HOST", "proxy.example, other.example")
    access = Access(Settings())
    access.check({b"host": b"other.example:443", b"origin": b"https://proxy.example"}, "127.0.0.1")
    with pytest.raises(Refusal, match="needs an API key"):
        access.check({b"host": b"localhost"}, "192.0.2.1")


def test_a_bind_beyond_loopback_needs_a_key():
    command = [*SERVE, "--host", "0.0.0.0", "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=30)
    assert ended.returncode == 1
    assert "needs an API key" in ended.stderr


def test_a_key_guards_all_but_probes_and_static_pages(tmp_path):
    (tmp_path / "key").write_text("open sesame\n")
    with serve("--api-key-file", tmp_path / "key", "--no-programs") as server, httpx.Client() as http:

        def status(path, key=None):
            return http.get(server.url + path, headers={"authorization": key} if key else {}).status_code

        assert [status(path) for path in ("/health/live", "/health/ready", "/docs", "/")] == [200] * 4
        assert [status(path) for path in ("/metrics", "/v1/functions", "/v1/functions/f")] == [401] * 3
        assert status("/metrics", "Bearer open") == 401
        assert status("/metrics", "Bearer open sesame") == 200
        with pytest.raises(ServerError, match="API key is missing or wrong"):
            submit("f", [1], server.url, api_key="wrong").result()
        with pytest.raises(ServerError, match="runs no submitted functions"):
            submit(torch.sin, torch.ones(2), server.url, api_key="open sesame").result()
        assert server.workers() == []


def test_tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certs", certificate]
    with serve(*flags) as server, httpx.Client(verify=trust, base_url=server.url) as http:
        assert server.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            http.get("/health/ready")
        trust.load_cert_chain(certificate, key)
        assert http.get("/health/ready").status_code == 200
        assert (
            http.post(f"/v1/programs/{'0' * 64}", content=bytes(300_000)).json()["error"]["code"] == "missing"
        )
    ended = subprocess.run([*SERVE, "--port", "0", "--ssl-certfile", key], capture_output=True, timeout=30)
    assert (ended.returncode, b"cannot load the TLS certificate" in ended.stderr) == (1, True)
