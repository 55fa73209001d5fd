import math
import os
import subprocess
import time

import torch

from abreast_engine.planning.cpu import compiler
from abreast_engine.programs.paths import Paths


def test_compiling_gives_way_to_requests_and_starts_again(tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setenv("ABREAST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "MOST_HELD_SECONDS", math.inf)
    program, own = Paths(torch.sin).route(torch.ones(3))[0].program, compiler.Compiler()
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    library = own.request(program, {}, threaded=False, awaited=False)
    for count in (1, 2):
        own.held_until = 0
        while len(started) < count or os.getpriority(os.PRIO_PROCESS, started[-1].pid) < 19:
            assert not library.done()
            time.sleep(0.01)
        own.held_until = math.inf
        assert started[-1].wait(10) == -9
    assert not library.done()
