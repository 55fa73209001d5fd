"""Gets a program and its weights to whichever server answers.

A miss is met by uploading what is missing. If that is then missing again, the server has restarted or a
load balancer has sent the upload elsewhere, so the request carries it.
"""

import threading
from collections.abc import Callable, Collection

from abreast.connection import Connection
from abreast.errors import ServerError
from abreast.wire.parts import Part

_MOST_LOSSES = 3  # of blobs that the very same request carried
_SETTLED_AFTER = 256  # requests without a miss


class Delivery:
    """Runs examples through one program. `blob` gives the bytes that a digest names."""

    def __init__(
        self,
        connection: Connection,
        digest: str,
        blob: Callable[[str], bytes | memoryview],
        uploading: threading.Lock,
    ) -> None:
        self._connection, self._route, self._blob = connection, f"/v1/programs/{digest}", blob
        self._uploading = uploading
        self._uploaded: dict[str, None] = {}
        self._remedies = 0
        # Under round robin, the request after a miss never reaches the replica that missed. So each
        # further miss makes one more request carry the blobs, until that run covers every replica.
        self._run_length = 0
        self._to_carry = 0
        self._since_miss = 0

    def run(self, parts: list[Part], stop: threading.Event) -> list[Part]:
        while True:
            with self._uploading:
                if self._to_carry:
                    self._to_carry -= 1
                    return self._carry(parts, stop)
                remedies = self._remedies
                self._since_miss += 1
            outcomes = self._attempt(parts, stop, ())
            if isinstance(outcomes, list):
                return outcomes
            with self._uploading:
                if remedies != self._remedies:
                    continue  # another chunk has met the same miss
                self._remedies += 1
                if not self._upload(outcomes.missing, stop):
                    self._run_length = 1 if self._since_miss > _SETTLED_AFTER else self._run_length + 1
                    self._to_carry, self._since_miss = self._run_length - 1, 0
                    return self._carry(parts, stop)

    def _carry(self, parts: list[Part], stop: threading.Event) -> list[Part]:
        losses = 0
        while not isinstance(outcomes := self._attempt(parts, stop, self._uploaded), list):
            if not self._upload(outcomes.missing, stop) and (losses := losses + 1) == _MOST_LOSSES:
                outcomes.add_note("The server cannot hold them all at once: raise its --cache-bytes.")
                raise outcomes
        return outcomes

    def _upload(self, missing: Collection[str], stop: threading.Event) -> bool:
        """False if they have all been uploaded before."""
        new = [digest for digest in missing if digest not in self._uploaded]
        for digest in new:
            self._connection.upload(digest, self._blob(digest), stop)
            self._uploaded[digest] = None
        return bool(new)

    def _attempt(
        self, parts: list[Part], stop: threading.Event, carried: Collection[str]
    ) -> list[Part] | ServerError:
        try:
            return self._connection.run(
                self._route, parts, stop, {each: self._blob(each) for each in carried}
            )
        except ServerError as error:
            if error.code != "missing":
                raise
            return error
