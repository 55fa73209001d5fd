"""A callable, captured here and run on a server as programs: one for each path that examples take."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from abreast.connection import Connection
from abreast.errors import ServerError, exception_for
from abreast.jobs.inputs import pack_examples
from abreast.wire import parts as wire
from abreast.wire.arrays import Array, as_tensors, is_array, is_tensor
from abreast.wire.nests import Node
from abreast.wire.parts import Failure, Part, Rows
from abreast_engine.errors import CaptureError
from abreast_engine.programs.capture import Path
from abreast_engine.programs.nests import arguments_of
from abreast_engine.programs.paths import Paths, split
from abreast_engine.torch_private.nests import tree_flatten, tree_unflatten

_UPLOAD_ROUNDS = 8


class RemoteProgram:
    concurrency = 3

    def __init__(self, connection: Connection, fn: Callable[..., Any]) -> None:
        self._connection = connection
        self._paths = Paths(fn)
        self._uploading = threading.Lock()
        self._uploads = 0

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        outcomes: list[Any] = [None] * len(examples)
        missed: defaultdict[int, list[Path]] = defaultdict(list)
        requests = self._route_together(examples) or self._route_each(examples, missed, outcomes)
        while requests:
            again = []
            for path, indices, parts in requests:
                replies = wire.unpack(self._send(path, parts, stop), as_tensors)
                for index, reply in zip(indices, replies, strict=True):
                    if type(reply) is not Failure:
                        inputs = split(examples[index]).tensors if path.written else ()
                        outcomes[index] = path.result(reply, inputs)
                    elif reply.code == "guard_miss":
                        missed[index].append(path)
                        again.append(index)
                    elif reply.code == "function_error":  # only the function itself knows its own error
                        outcomes[index] = self._call_directly(examples[index])
                    else:
                        outcomes[index] = exception_for(reply)
            requests = self._route_each(examples, missed, outcomes, again)
        return outcomes

    def _route_together(self, examples: Sequence[Any]) -> list[tuple[Path, Sequence[int], list[Part]]]:
        """Alike examples of arrays alone follow the first one; the guards catch any that differ."""
        first = examples[0]
        arguments = arguments_of(first)
        if not all(map(is_array, arguments)):
            return []
        rows, *others = pack_examples(examples)
        if others or not isinstance(rows, Rows):
            return []
        routed = self._route(first, [])
        if isinstance(routed, Exception):
            return []
        inputs = Rows(rows.count, Node("tuple", [None] * len(arguments)), rows.columns)
        return [(routed[0], range(rows.count), [inputs])]

    def _route_each(
        self,
        examples: Sequence[Any],
        missed: dict[int, list[Path]],
        outcomes: list[Any],
        indices: Sequence[int] | None = None,
    ) -> list[tuple[Path, Sequence[int], list[Part]]]:
        inputs: defaultdict[Path, dict[int, Any]] = defaultdict(dict)
        for index in range(len(examples)) if indices is None else indices:
            routed = self._route(examples[index], missed.get(index, []))
            if isinstance(routed, Exception):
                outcomes[index] = routed
            elif any(routed[0].program.digest == path.program.digest for path in missed.get(index, [])):
                # A near-tie that rounds one way here and the other way there.
                outcomes[index] = self._call_directly(examples[index])
            else:
                inputs[routed[0]][index] = tuple(routed[1])
        return [(path, list(each), wire.pack(each.values())) for path, each in inputs.items()]

    def _route(self, example: Any, missed: list[Path]) -> tuple[Path, Sequence[Any]] | Exception:
        try:
            return self._paths.route(example, missed=tuple(missed))
        except CaptureError:
            raise
        except Exception as error:
            return error

    def _call_directly(self, example: Any) -> Any:
        try:
            leaves, structure = tree_flatten(self._paths.call(example))
        except Exception as error:
            return error
        return tree_unflatten(
            [leaf.detach().clone() if is_tensor(leaf) else leaf for leaf in leaves], structure
        )

    def _send(self, path: Path, parts: list[Part], stop: threading.Event) -> list[Part]:
        rounds = 0
        while True:
            uploads = self._uploads
            try:
                return self._connection.run(f"/v1/programs/{path.program.digest}", parts, stop)
            except ServerError as error:
                if error.code != "missing":
                    raise
                with self._uploading:
                    if uploads != self._uploads:
                        continue  # another chunk has met the same miss
                    if (rounds := rounds + 1) > _UPLOAD_ROUNDS:
                        error.add_note("The server loses them between uploads: is its --cache-bytes too low?")
                        raise
                    for digest in error.missing:
                        self._connection.upload(digest, _blob(path, digest), stop)
                    self._uploads += 1


def _blob(path: Path, digest: str) -> bytes | memoryview:
    return path.program.to_bytes() if digest == path.program.digest else Array.of(path.weights[digest]).data
