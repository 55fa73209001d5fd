"""What start-up prints: how each function runs, and a curl line that works as it stands."""

import logging
import shlex

from abreast_server.workers.messages import FunctionInfo

_LONGEST_BODY = 1000


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def announce(functions: dict[str, FunctionInfo], url: str, keyed: bool) -> None:
    curl = 'curl -H "Authorization: Bearer $ABREAST_API_KEY"' if keyed else "curl"
    for name, info in functions.items():
        address = f"{url}/v1/functions/{name}"
        post = f"{curl} {shlex.quote(address)}"
        as_json = f"{post} -H 'Content-Type: application/json'"
        body = info.example.decode()
        if len(body) <= _LONGEST_BODY and body.isprintable():
            lines = [f"{as_json} -d {shlex.quote(body)}"]
        else:
            lines = [f"{curl} -s {shlex.quote(address + '/example')} | {as_json} -d @-"]
        if info.takes_bytes:
            lines.append(f"or, for a file of yours: {post} --data-binary @FILE")
        print(f"\n{info.explanation.strip()}", *lines, sep="\n  ")
    print(f"\nReady. Docs are at {url}/docs", flush=True)
