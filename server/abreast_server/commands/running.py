"""`abreast run`: a file of examples through a served function, into a file of records."""

import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from abreast.connection import Connection
from abreast.jobs.pipeline import Pipeline
from abreast.jobs.progress import ProgressBar
from abreast.targets import Target
from abreast.targets.named import ServedFunction, route_to
from abreast.wire import parts as wire
from abreast.wire.parts import Failure
from abreast_server import json_text
from abreast_server.commands.readers import Chunk, Parameters, Reader, RunError, reader_for
from abreast_server.commands.records import Note, Records, note_beside, record, writing

_FAILURES_SHOWN = 10
_NOT_JSON_LINES = (".npy", ".npz", ".safetensors", ".pt", ".csv", ".parquet")


class _Recording(Target):
    """A served function as a job's target. Each outcome is a record, and for a failure its report."""

    concurrency = ServedFunction.concurrency

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._route = connection, route_to(name)

    def run(self, examples: Chunk, stop: threading.Event) -> list[tuple[bytes, str | None]]:
        outcomes = wire.unpack(self._connection.run(self._route, examples.parts, stop), json_text.as_lists)
        return [
            (record(place, outcome), _report(place, outcome) if type(outcome) is Failure else None)
            for place, outcome in zip(examples.places, outcomes, strict=True)
        ]


def run(
    connection: Connection, name: str, source: Path, output: Path, overwrite: bool, progress: bool | None
) -> int:
    """Returns how many examples failed."""
    if output.exists() and output.samefile(source):
        raise RunError("the output is the input: choose another")
    if output.suffix.lower() in _NOT_JSON_LINES:
        raise RunError(f"the output is JSON Lines, so name it {output.with_suffix('.jsonl')}")
    functions = connection.functions()
    if name not in functions:
        raise RunError(f"no function is named {name!r}; those served are: {', '.join(functions) or 'none'}")
    reader = reader_for(source, Parameters(functions[name]["request_schema"]), [output, note_beside(output)])
    note = Note(name, functions[name]["weights"], reader.fingerprint)
    with writing(output, note, overwrite) as records:
        if records.count:
            say(f"resuming after {records.count:,} of {reader.total:,} examples")
        try:
            _pump(_Recording(connection, name), reader, records, progress)
        except BaseException:
            say("stopped before the end: the same command, without --overwrite, will resume")
            raise
    say(f"{records.count - records.failures:,} results and {records.failures:,} errors are in {output}")
    return records.failures


def say(text: str, write: Callable[..., None] = print) -> None:
    """What the terminal would obey, in a name or a message, is spelled out."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    write(f"abreast: {shown}", file=sys.stderr)


def _pump(target: _Recording, reader: Reader, records: Records, progress: bool | None) -> None:
    skipped = reader.start = records.count
    pipeline = Pipeline(target, reader, ProgressBar(reader.total, progress, skipped))
    pipeline.bounded = True
    shown = 0
    try:
        while chunk := pipeline.next_chunk(records.count - skipped, None):
            reports = [report for _, report in chunk[1] if report]
            records.append([line for line, _ in chunk[1]], len(reports))
            for report in reports[: _FAILURES_SHOWN - shown]:
                say(report, tqdm.write)  # above the progress bar
                shown += 1
    finally:
        pipeline.cancel()


def _report(place: dict[str, Any], failure: Failure) -> str:
    kind, where = list(place.items())[-1]
    return f"{kind} {where}: {failure.message}"
