"""What a supervisor and its fronts say to each other. No example or result passes this way."""

import msgspec

from abreast_server.metrics import Family
from abreast_server.replies import Reply
from abreast_server.workers.messages import AppSource, FunctionInfo


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class PoolMessage(Message):
    pool: str


# From the supervisor.


class Setup(Message):
    settings: str  # JSON
    app: AppSource | None


class Described(PoolMessage):
    functions: dict[str, FunctionInfo]


class Settled(PoolMessage):
    error: str | None


class Joined(PoolMessage):
    worker: int  # never used twice
    actor: str | None  # else its channel's descriptors have been sent


class Gone(PoolMessage):
    worker: int
    cut_off: bool


class Grant(PoolMessage):
    worker: int
    wanted: bool  # it answers a Want
    last_turn: float  # seconds that the batch before took


class Recall(PoolMessage):
    worker: int


class RefuseAll(PoolMessage):
    reply: Reply


class Folder(Message):
    """Every front is told, and not only the one that asked."""

    asked: bool
    path: str | None
    errno: int = 0  # why there is none


# From a front.


class Up(Message):
    pass


class Down(Message):
    """Its last word. It has not used any worker that it has yet to return."""


class Want(PoolMessage):
    """Any worker. A front has one such wish at a time."""


class Return(PoolMessage):
    worker: int
    last_turn: float = 0.0
    again: bool = False  # it holds paused batches of this front's
    fault: str | None = None  # why it must be replaced


class BlobUsed(Message):
    digest: str
    added: int | None = None  # its size, if it is new


class OpenFolder(Message):
    pass


# Both ways.


class Tier(PoolMessage):
    function: str
    tier: str


class Measure(Message):
    pass


class Measured(Message):
    families: list[Family]


ToFront = (
    Described | Settled | Joined | Gone | Grant | Recall | RefuseAll | Tier | Folder | Measure | Measured
)
ToSupervisor = Up | Down | Want | Return | BlobUsed | OpenFolder | Tier | Measure | Measured
