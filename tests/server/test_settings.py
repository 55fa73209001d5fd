import subprocess
import sys

import pytest
from tests.servers import ROOT, environment

from abreast_server.replies import STATUS
from abreast_server.settings import Settings


def test_the_docs_list_every_setting_and_error_code():
    manual, protocol = ((ROOT / "docs" / name).read_text() for name in ("settings.md", "protocol.md"))
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, []) else field.default
        assert f"| `--{name.replace('_', '-')}` | {default} | {field.description} |" in manual
    for code, status in STATUS.items():
        assert f"| `{code}` | {status} |" in protocol


def test_the_front_loads_neither_torch_nor_ray():
    script = (
        "import sys, abreast_server.cli, abreast_server.serving; assert not {'torch', 'ray'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ray_without_its_extra_names_the_remedy():
    script = "import sys; sys.modules['ray'] = None; import abreast_server.__main__"
    command = [sys.executable, "-c", script, "serve", "--port", "0", "--ray", "127.0.0.1:1"]
    ended = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=90)
    assert ended.returncode == 1
    assert ended.stderr.startswith(
        'abreast: cannot start: --ray needs the ray extra: run pip install ".[ray]"'
    )


@pytest.mark.parametrize("address", ["local", "head", "ray://head:10001", "http://head:8265"])
def test_ray_takes_only_the_address_of_a_running_cluster(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Settings(ray=address)
