"""A finished reply, and every error code with its HTTP status."""

from typing import Any

import msgspec

STATUS = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "missing": 409,
    "too_large": 413,
    "bad_input": 422,
    "bad_program": 422,
    "function_error": 422,
    "guard_miss": 422,
    "unsendable": 422,
    "overloaded": 429,
    "out_of_memory": 500,
    "worker_died": 500,
    "unavailable": 503,
    "deadline": 504,
    "run_time_limit": 504,
}


class Reply(msgspec.Struct, array_like=True, gc=False):
    body: bytes
    status: int = 200
    binary: bool = False
    headers: dict[str, str] | None = None


def error_reply(code: str, message: str, **details: Any) -> Reply:
    return Reply(msgspec.json.encode({"error": {"code": code, "message": message, **details}}), STATUS[code])


def missing_reply(digests: list[str]) -> Reply:
    return error_reply("missing", "the server lacks a program or its weights: upload them", missing=digests)


class Refusal(Exception):
    """Ends a request with an error reply. The message is written for the caller."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def reply(self) -> Reply:
        return error_reply(self.code, str(self))


SHUTTING_DOWN = Refusal("unavailable", "the server is shutting down")
