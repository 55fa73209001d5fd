"""The status page. It is static: its script reads /metrics, with the key that the visitor types."""

import base64
import functools
import hashlib
from importlib.resources import files

from abreast_server.replies import Reply


@functools.cache
def status_page() -> Reply:
    html, script = ((files(__package__) / name).read_text("utf-8") for name in ("status.html", "status.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
    )
    page = html.replace("<script></script>", f"<script>{script}</script>")
    fields = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy}
    return Reply(page.encode(), headers=fields)
