"""Inductor's ahead-of-time compiler, and the loader of what it makes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_OPTIONS = {
    "cpp.vec_isa_ok": True,  # else each instruction set is tried in a process of its own
    "compile_threads": 1,
    "pattern_matcher": False,  # it would move ReLU into oneDNN, which turns NaN into 0
    "aot_inductor.precompile_headers": True,
}


def compile_library(fn: Callable[..., Any], fakes: Sequence[Tensor], target: Path, threaded: bool) -> None:
    """Only for a process of its own: it changes Inductor's tables, and may never return."""
    from torch._inductor import ir, lowering, mkldnn_ir
    from torch._inductor.compile_fx import compile_fx_aot
    from torch.fx.experimental.proxy_tensor import make_fx

    if torch.backends.mkldnn.is_available():  # Inductor's own lowering wants the weights compiled in
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = lambda *args: ir.TensorBox.create(
            mkldnn_ir.LinearUnary.create(*args)
        )
    options = _OPTIONS | ({"cpp.dynamic_threads": True} if threaded else {"cpp.threads": 1})
    fake_mode = torch._guards.detect_fake_mode(fakes)
    with torch.no_grad():
        module = make_fx(lambda *inputs: fn(*inputs), tracing_mode="symbolic")(*fakes)
        with torch._guards.tracing(torch._guards.TracingContext(fake_mode)):
            compile_fx_aot(
                module, list(fakes), config_patches=options | {"aot_inductor.output_path": str(target)}
            )
    for calls in target.parent.glob("*.wrapper.json"):  # the ops that it leaves to the dispatcher
        calls.rename(target.with_suffix(".json"))


def load_library(library: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    loader: Any = torch._C._aoti.AOTIModelContainerRunnerCpu
    run: Callable[[list[Tensor]], list[Tensor]] = loader(str(library), 1).run
    return run
