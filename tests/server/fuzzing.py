"""Makes damaged bodies and programs. As a command, it tries odd arguments on the ops that programs may use:

    python -m tests.server.fuzzing [CALLS PER OP] [PATTERN OF NAMES]

It lists the calls that crash, hang, or give results that depend on what was in fresh memory. Needs glibc.
"""

import contextlib
import ctypes
import mmap
import os
import random
import re
import resource
import signal
import sys
import warnings

import torch

import abreast_engine.rules  # noqa: F401  (fills the registry)
from abreast_engine.registry import ENTRIES

INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, -1, -1, -2, 5, 1000, -1000, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, 1.0, -1.0, 2.0, 1e30, -1e30, float("inf"), float("nan")]
WORDS = ["", "none", "tanh", "floor", "trunc", "sum", "mean", "amax", "add", "L", "reduced", "gels", "left"]
DTYPES = [torch.float32] * 6 + [torch.int64] * 3 + [torch.bool, torch.uint8, torch.int32, torch.complex64]
_M_PERTURB = -6


def damaged(data, rng, format):
    """Changes one value of the document, or a few of its bytes."""
    if rng.random() < 0.3:
        start = rng.randrange(len(data))
        return data[:start] + rng.randbytes(rng.randint(0, 2)) + data[start + rng.randint(0, 2) :]
    nests, places = [root := [format.decode(data)]], []
    for nest in nests:
        for key in nest if isinstance(nest, dict) else range(len(nest)):
            places.append((nest, key))
            nests += [nest[key]] if isinstance(nest[key], dict | list) else []
    (nest, key), (other_nest, other_key) = rng.choices(places, k=2)
    transplant = format.decode(format.encode(other_nest[other_key]))
    odd = [None, True, [], {}, [nest[key]] * 2, rng.choice(FLOATS), rng.choice(WORDS), transplant]
    nest[key] = rng.choice(INTEGERS if type(nest[key]) is int and rng.random() < 0.8 else odd)
    return format.encode(root[0])


def argument_for(kind, name, rng, usual):
    if kind.startswith("Optional"):
        return None if rng.random() < 0.4 else argument_for(kind[9:-1], name, rng, usual)
    if kind.startswith("List"):
        return [argument_for(kind[5:-1], name, rng, usual) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
    if kind == "Tensor":
        shape, dtype = usual if rng.random() < 0.6 else _form(rng)
        if any(word in name for word in ("ind", "target", "sorter", "repeats")):
            dtype = torch.int64
        values = torch.randn(shape) * 2
        if values.numel() and rng.random() < 0.4:
            values.view(-1)[rng.randrange(values.numel())] = rng.choice([*INTEGERS, *FLOATS])
        return (values.abs() if rng.random() < 0.5 else values).to(dtype)
    if name.endswith("dtype"):
        return rng.choice(DTYPES)
    choices = {
        "int": INTEGERS,
        "float": FLOATS,
        "number": INTEGERS + FLOATS,
        "bool": [False, True],
        "str": WORDS,
    }
    return None if name in ("layout", "pin_memory") else rng.choice(choices.get(kind, [None]))


def _form(rng):
    return [rng.choice([0, 1, 2, 2, 3, 3, 3]) for _ in range(rng.randint(0, 5))], rng.choice(DTYPES)


def results_with_fresh_memory_of(byte, op, arguments):
    ctypes.CDLL(None).mallopt(_M_PERTURB, byte)
    torch.manual_seed(0)
    results = op(**arguments)
    tensors = [x for x in (results if isinstance(results, tuple | list) else [results]) if torch.is_tensor(x)]
    return [repr(x.tolist()) for x in tensors if 0 < x.numel() < 10_000]


def try_op(op, calls, note):
    """In a child process, with the call in progress written to `note`."""
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rng = random.Random(f"{op} {calls}")
    for _ in range(calls):
        usual = _form(rng)
        wanted = [each for each in op._schema.arguments if not each.has_default_value() or rng.random() < 0.5]
        arguments = {each.name: argument_for(str(each.type), each.name, rng, usual) for each in wanted}
        brief = {
            k: (v.dtype, v.shape, v.flatten()[:9].tolist()) if torch.is_tensor(v) else v
            for k, v in arguments.items()
        }
        note[:] = " ".join(repr(brief).split()).encode().ljust(len(note))[: len(note)]
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
        with contextlib.suppress(Exception):
            if results_with_fresh_memory_of(1, op, arguments) != results_with_fresh_memory_of(
                170, op, arguments
            ):
                return 1
    return 0


def main(calls="300", part=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    note = mmap.mmap(-1, 700)
    for op in [op for op, known in ENTRIES.items() if known.allowed and re.search(part, str(op))]:
        if not (child := os.fork()):
            os._exit(try_op(op, int(calls), note))
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            fault = signal.Signals(-status).name if status < 0 else "reads fresh memory"
            print(f"{op}: {fault}: {note[:].decode().strip()}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
