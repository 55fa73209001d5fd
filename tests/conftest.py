import os

import pytest

from tests.servers import ROOT, serve


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ABREAST_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def server():
    """Serves tests/server/apps/everyday.py. Tests share it, so they must leave its workers alive."""
    limits = ["--body-bytes", 1 << 20, "--request-examples", 2000]
    with serve(ROOT / "tests/server/apps/everyday.py", "--workers", 1, "--threads", 1, *limits) as running:
        yield running
