"""The inputs of `abreast run`, as sources of chunks."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from abreast.wire import parts as wire
from abreast.wire.parts import Failure, Part
from abreast_server import json_text


class RunError(Exception):
    """The run cannot start or go on. The message is for the user."""


@dataclass
class Chunk:
    places: list[dict[str, Any]]  # of each example in the input, as its record will give them
    parts: list[Part]

    def __len__(self) -> int:
        return len(self.places)


class Parameters:
    """A served function's parameters, from its request schema."""

    def __init__(self, request_schema: dict[str, Any]) -> None:
        schemas = request_schema["properties"]
        self._names = list(schemas)
        only = schemas[self._names[0]] if len(schemas) == 1 else {"type": None}
        self.takes_bytes = only.get("format") == "byte"
        self._takes_an_object = only.get("type", "object") == "object"

    def arguments(self, value: Any, what: str) -> tuple[Any, ...] | Failure:
        """From an object keyed by the parameters, which may hold more, or from a lone parameter's value."""
        names, is_object = self._names, type(value) is dict
        if self._takes_an_object:
            return (value[names[0]] if is_object and type(value.get(names[0])) is dict else value,)
        if is_object and all(map(value.__contains__, names)):
            return tuple(map(value.__getitem__, names))
        if len(names) == 1 and not is_object:
            return (value,)
        found = f"it has {list(value)!r:.200}" if is_object else "it names nothing"
        return Failure("bad_input", f"{what} must name the parameters {names}, but {found}")


class Reader:
    total: int | None
    fingerprint: str  # changes if the examples do
    start = 0  # the next example; set it before the first `take` to skip some

    def take(self, most: int, room: int) -> Chunk:
        raise NotImplementedError

    def close(self) -> None:
        pass


def reader_for(path: Path, parameters: Parameters, own_files: list[Path]) -> Reader:
    """`own_files` are those that the run writes."""
    if path.is_dir():
        return _Folder(path, parameters, own_files)
    if not path.is_file():
        raise RunError(f"{path} is a pipe or a device, which cannot be read twice: save it to a file")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _Lines(path, parameters)
        case ".npy":
            return _Columns(path, _npy_columns, parameters)
        case ".safetensors":
            return _Columns(path, _safetensors_columns, parameters)
    raise RunError(f"{path} must be a .jsonl, .npy or .safetensors file, or a folder")


class _OneByOne(Reader):
    _left: Iterator[Any] | None = None

    def take(self, most: int, room: int) -> Chunk:
        self._left = self._left or itertools.islice(self._entries(), self.start, None)
        places, examples = [], []
        for entry in itertools.islice(self._left, most):
            place, example, size = self._read(entry)
            places.append({"index": self.start, **place})
            examples.append(example)
            self.start += 1
            if (room := room - size) <= 0:
                break
        return Chunk(places, wire.pack(examples))

    def _entries(self) -> Iterator[Any]:
        raise NotImplementedError

    def _read(self, entry: Any) -> tuple[dict[str, Any], Any, int]:
        """Where the example is, the example or its Failure, and its size in bytes."""
        raise NotImplementedError


class _Lines(_OneByOne):
    def __init__(self, path: Path, parameters: Parameters) -> None:
        self._path, self._parameters = path, parameters
        self.total = sum(1 for _ in self._entries())
        self.fingerprint = _digest(path)

    def _entries(self) -> Iterator[tuple[int, str]]:
        # Bytes that are not UTF-8 are kept, so that they fail their own line and no other.
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            yield from ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())

    def _read(self, entry: tuple[int, str]) -> tuple[dict[str, Any], Any, int]:
        number, line = entry
        value = json_text.parse(line.encode(errors="surrogateescape"), "the line")
        example = value if type(value) is Failure else self._parameters.arguments(value, "the line")
        return {"line": number}, example, len(line)


class _Folder(_OneByOne):
    """Every file at any depth that is not hidden, in order of name."""

    def __init__(self, path: Path, parameters: Parameters, own_files: list[Path]) -> None:
        if not parameters.takes_bytes:
            raise RunError(f"{path} is a folder, which only a function of one bytes parameter can take")
        self._path = path = path.resolve()
        own = {file.resolve() for file in own_files}
        stats = {file.relative_to(path): stat for file, stat in _files_below(path, {path}) if file not in own}
        self._names = sorted(stats)
        self.total = len(self._names)
        listing = [(str(name), stats[name].st_size, stats[name].st_mtime_ns) for name in self._names]
        self.fingerprint = hashlib.sha256(ascii(listing).encode()).hexdigest()

    def _entries(self) -> Iterator[Path]:
        return iter(self._names)

    def _read(self, entry: Path) -> tuple[dict[str, Any], Any, int]:
        place = {"file": os.fsencode(entry).decode(errors="backslashreplace")}
        try:
            data = (self._path / entry).read_bytes()
        except OSError as error:
            return place, Failure("bad_input", f"cannot read the file: {error.strerror}"), 0
        return place, data, len(data)


def _files_below(folder: Path, above: set[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """Follows links, but not round in a circle. What cannot be read counts, to get an error record."""
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry, entry.stat()
        elif not os.access(entry, os.R_OK):
            yield entry, entry.lstat()
        elif entry.is_dir() and (real := entry.resolve()) not in above:
            yield from _files_below(entry, above | {real})


class _Columns(Reader):
    """Arrays whose first dim counts examples. They stay on disk, and are read a slice at a time."""

    def __init__(self, path: Path, load: Callable[[Path], Mapping[str, Any]], parameters: Parameters) -> None:
        try:
            columns = dict(load(path))
        except Exception as error:  # each library has its own
            raise RunError(f"cannot read {path} as a {path.suffix} file: {error}") from None
        arguments = parameters.arguments(columns, str(path))
        if len(columns) == 1 and (isinstance(arguments, Failure) or "" in columns):
            arguments = parameters.arguments(next(iter(columns.values())), str(path))  # under any name
        if isinstance(arguments, Failure):
            raise RunError(arguments.message)
        self._arguments = arguments
        shapes: list[tuple[int, ...]] = []
        _each(arguments, lambda column: shapes.append(tuple(column.shape)))
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise RunError(f"the first dim counts examples, so {path} cannot have the shapes {shapes}")
        self.total = self._count = shapes[0][0]
        self.fingerprint = _digest(path)
        self._file_bytes = path.stat().st_size

    def take(self, most: int, room: int) -> Chunk:
        fitting = max(room * self._count // self._file_bytes, 1)
        rows = range(self._count)[self.start : self.start + min(most, fitting)]
        self.start += len(rows)
        stacked = _each(self._arguments, lambda column: column[rows.start : rows.stop])
        try:
            parts: list[Part] = [wire.pack_stacked(stacked, len(rows))]
        except TypeError:  # text, which travels as plain values
            parts = wire.pack(_row(stacked, index) for index in range(len(rows)))
        return Chunk([{"index": index} for index in rows], parts)


def _npy_columns(path: Path) -> Mapping[str, Any]:
    array = np.lib.format.open_memmap(path, mode="r")  # which refuses pickled objects
    if extra := path.stat().st_size - array.offset - array.nbytes:
        raise ValueError(f"{extra:,} bytes follow its first array: concatenate the arrays and save them once")
    return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"": array}


def _safetensors_columns(path: Path) -> Mapping[str, Any]:
    from safetensors.torch import load_file  # NumPy lacks some of the format's dtypes

    return load_file(path)


def _each(nest: Any, change: Callable[[Any], Any]) -> Any:
    if type(nest) is dict:
        return {key: _each(child, change) for key, child in nest.items()}
    return tuple(_each(child, change) for child in nest) if type(nest) is tuple else change(nest)


def _row(stacked: Any, index: int) -> Any:
    return _each(stacked, lambda column: column[index])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
