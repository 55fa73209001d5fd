import subprocess
import sys

from tests.servers import ROOT

from abreast_server.replies import STATUS
from abreast_server.settings import Settings


def test_the_docs_list_every_setting_and_error_code():
    manual, protocol = ((ROOT / "docs" / name).read_text() for name in ("settings.md", "protocol.md"))
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, []) else field.default
        assert f"| `--{name.replace('_', '-')}` | {default} | {field.description} |" in manual
    for code, status in STATUS.items():
        assert f"| `{code}` | {status} |" in protocol


def test_the_front_loads_no_torch():
    script = "import sys, abreast_server.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
