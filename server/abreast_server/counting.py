"""Whether a short request is bulk. Its size does not tell: a few bytes may start a long simulation."""

import msgspec

from abreast_server import v2


class _Part(msgspec.Struct):
    count: int = 1


class _Tensor(msgspec.Struct):
    shape: list[int]


class _Inference(msgspec.Struct):
    inputs: list[_Tensor]


_decode_parts = msgspec.msgpack.Decoder(list[_Part]).decode
_decode_inference = msgspec.json.Decoder(_Inference).decode


def holds_several(codec: str, body: bytes) -> bool:
    try:
        if codec == "v2":
            tensors = _decode_inference(v2.unwrap(body)[1]).inputs
            return any(count > 1 for each in tensors for count in each.shape[:1])
        return sum(part.count for part in _decode_parts(body)) > 1
    except (ValueError, msgspec.DecodeError, RecursionError):  # a worker will say what is wrong with it
        return False
