"""Turns a graph into a Python function.

The source holds only numbered names and integers. Ops, strings and all else reach it through its globals, so
no text from a submitted program is ever parsed as code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from abreast_engine.programs.graph import Graph, Here, Step, Value, expect
from abreast_engine.programs.sizes import FUNCTIONS, Formula, Symbol
from abreast_engine.torch_private.ops import direct_call

# (sizes, *inputs) -> the outputs, or None if a guard step fails.
Compiled = Callable[..., Any]


def compile_graph(
    graph: Graph, device: torch.device, on_step: Callable[[Step], None] | None = None
) -> Compiled:
    return _Writer(device).function(graph, on_step)


class _Writer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.globals: dict[str, Any] = {}
        self.names: dict[Value | Symbol | Formula, str] = {}
        self.lines: list[str] = []

    def function(self, graph: Graph, on_step: Callable[[Step], None] | None) -> Compiled:
        parameters = ", ".join(map(self.define, graph.inputs))
        last_use = {value: step for step in graph.steps for value in (*step.outputs, *step.inputs)}
        for value in (*graph.outputs, *graph.constants):
            last_use.pop(value, None)
        for step in graph.steps:
            if on_step:
                self.lines.append(f"{self.share(on_step)}({self.share(step)})")
            self.write(step)
            # Freed at once, a buffer is still in cache when the next op takes it.
            touched = dict.fromkeys((*step.inputs, *step.outputs))
            if done := [self.names[value] for value in touched if last_use.get(value) is step]:
                self.lines.append(f"del {', '.join(done)}")
        self.lines.append(f"return {self.use(graph.outputs)}")
        source = "\n    ".join([f"def run(sizes, {parameters}):", *self.lines])
        exec(compile(source, "<frozen abreast plan>", "exec"), self.globals)
        run: Compiled = self.globals.pop("run")
        return run

    def write(self, step: Step) -> None:
        arguments = [self.use(arg) for arg in step.args]
        if step.op is expect:
            self.lines.append(f"if not {arguments[0]}: return None")
            return
        if step.kwargs:
            pairs = (f"{self.share(name)}: {self.use(arg)}" for name, arg in step.kwargs.items())
            arguments.append(f"**{{{', '.join(pairs)}}}")
        call = f"{self.share(direct_call(step.op))}({', '.join(arguments)})"
        self.lines.append(f"{self.define(step.result)} = {call}")

    def define(self, result: Any) -> str:
        if isinstance(result, Sequence):
            return f"[{', '.join(map(self.define, result))}]"
        return "_" if result is None else self.names.setdefault(result, f"v{len(self.names)}")

    def use(self, arg: Any) -> str:
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self.use, arg))}]"
        if isinstance(arg, Value):
            return self.names[arg] if arg.constant is None else self.share(arg.constant)
        if isinstance(arg, Symbol | Formula):
            if arg not in self.names:
                if isinstance(arg, Symbol):
                    source = f"sizes[{self.share(arg)}]"
                else:
                    source = f"{self.share(FUNCTIONS[arg.function])}(*{self.use(arg.args)})"
                self.lines.append(f"{self.define(arg)} = {source}")
            return self.names[arg]
        return repr(arg) if type(arg) is int else self.share(self.device if arg is Here else arg)

    def share(self, constant: object) -> str:
        name = f"g{len(self.globals)}"
        self.globals[name] = constant
        return name
