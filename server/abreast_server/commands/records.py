"""The output of `abreast run`: one JSON line per example, in order, and a note from which to resume."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from abreast.wire.parts import Failure
from abreast_server import json_text
from abreast_server.commands.readers import RunError

FORMAT = 1  # of the note, and of the records that it continues

_RECORD = re.compile(rb'\{"index":(\d+),(?:"line":\d+,|"file":"(?:[^"\\]|\\.)*",)?"(result|error)":')
_AFRESH = "pass --overwrite to start again, or choose another output"


class Note(msgspec.Struct):
    """Lies beside the output until the run ends. A run resumes only from a note equal to its own."""

    function: str
    weights: str
    input: str
    format: int = FORMAT


class _AnyNote(msgspec.Struct):
    format: int


def note_beside(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


def record(place: dict[str, Any], outcome: Any) -> bytes:
    if type(outcome) is not Failure:
        return json_text.encode({**place, "result": outcome}) + b"\n"
    error = {"code": outcome.code, "message": outcome.message, **json_text.error_details(outcome)}
    return json_text.encode({**place, "error": error}) + b"\n"


class Records:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.count = 0
        self.failures = 0

    def append(self, lines: list[bytes], failures: int) -> None:
        self._file.write(b"".join(lines))
        self._file.flush()
        self.count += len(lines)
        self.failures += failures

    def take_stock(self) -> None:
        """Counts the records of an earlier run, and drops the last if that run was cut off in it."""
        self._file.seek(end := 0)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            found = _RECORD.match(line)
            if not found or int(found[1]) != self.count:
                raise RunError(f"line {self.count + 1} of {self._file.name} has been changed: {_AFRESH}")
            end += len(line)
            self.count += 1
            self.failures += found[2] == b"error"
        self._file.truncate(end)


@contextlib.contextmanager
def writing(output: Path, note: Note, overwrite: bool) -> Iterator[Records]:
    """Starts the output or resumes it. The note goes once the block has ended without an error."""
    if output.exists() and not output.is_file():
        raise RunError(f"the output must be a plain file, and {output} is not")
    beside = note_beside(output)
    with output.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"another run is writing {output}") from None
        records = Records(file)
        if file.tell() and not overwrite:
            _require_same_run(output, beside, note)
            records.take_stock()
        else:
            file.truncate(0)  # before the note, which must never vouch for another run's records
            beside.write_bytes(msgspec.json.encode(note))
        yield records
        os.fsync(file.fileno())
        beside.unlink()


def _require_same_run(output: Path, beside: Path, note: Note) -> None:
    if not beside.exists():
        raise RunError(f"{output} exists, and is not an interrupted run: {_AFRESH}")
    text = beside.read_bytes()
    try:
        if (version := msgspec.json.decode(text, type=_AnyNote).format) != FORMAT:
            raise RunError(f"{beside} has format {version}, and this version resumes {FORMAT}: {_AFRESH}")
        earlier = msgspec.json.decode(text, type=Note)
    except ValueError as error:
        raise RunError(f"cannot read {beside} ({error}): {_AFRESH}") from None
    for field, other in (
        ("function", "another function"),
        ("weights", "other weights"),
        ("input", "other input"),
    ):
        if getattr(earlier, field) != getattr(note, field):
            raise RunError(f"{output} was begun with {other}: {_AFRESH}")
