import pytest
from tests.servers import ROOT, serve


@pytest.fixture(scope="session")
def server():
    """Serves tests/server/apps/interfaces.py. Tests share it, so they must leave its workers alive."""
    limits = ["--body-bytes", 1 << 20, "--request-examples", 2000]
    app = ROOT / "tests/server/apps/interfaces.py"
    with serve(app, "--threads", 1, *limits, PYTHONPATH=str(ROOT)) as running:
        yield running
