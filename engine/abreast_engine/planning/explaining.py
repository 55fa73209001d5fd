"""Says how a plan runs, and which of the user's lines slow it."""

from collections import Counter
from collections.abc import Iterator

from abreast_engine.errors import UNKNOWN_LINE
from abreast_engine.planning.executing import Executor
from abreast_engine.planning.tiers import Tiers
from abreast_engine.programs.capture import Path
from abreast_engine.programs.graph import Step

_EVENTS = {
    "loop": "{} has no batch rule, so it loops over the examples",
    "split": "examples disagree on {}, so the batch splits",
    "alone": "{} makes the function run once per example",
}
_MOST_OPS = 6


def tier_of(tiers: Tiers) -> str:
    if tiers.runners or tiers.not_planned is None:
        return "plan"
    return "loop" if tiers.not_batched else "vmap"


def explain(name: str, tiers: Tiers) -> str:
    if not tiers.runners and tiers.not_planned is None:
        return f"{name}: has not run yet; its tier is chosen when it sees an example"
    lines = [f"{name}: tier {tier_of(tiers)}"]
    for number, (path, runner) in enumerate(tiers.runners.items(), 1):
        digest = path.program.digest[:12]
        lines.append(f"  path {number}: {_inputs(path)} on {runner.executor.device}, program {digest}")
        lines += [f"    {line}" for line in _executor(runner.executor)]
    if tiers.not_planned:
        subject = "some examples run on a lower tier" if tiers.runners else "not planned"
        lines.append(f"  {subject}: {tiers.not_planned}")
        if tiers.not_batched not in (None, tiers.not_planned):
            lines.append(f"  not run under vmap: {tiers.not_batched}")
        if tiers.device is not None:
            lines.append("  lower tiers run where the function's weights are")
    lines += [f"  {event.line}: {_EVENTS[event.kind].format(event.cause)}" for event in tiers.events]
    return "\n".join(lines)


def _inputs(path: Path) -> str:
    described = []
    for value in path.signature.inputs:
        shape = ", ".join(str(size) if isinstance(size, int) else "*" for size in value.shape)
        described.append(f"{str(value.dtype).removeprefix('torch.')}[{shape}]")
    return ", ".join(described)


def _executor(executor: Executor) -> Iterator[str]:
    if executor.pipeline is None:
        yield f"replayed under eager vmap: {executor.problem}" if executor.problem else "not compiled yet"
        return
    stages = executor.pipeline.stages
    ways = ["packed by example" if stage.segmented else stage.mode.value for stage in stages]
    for way in dict.fromkeys(ways):
        steps = [
            step for stage, its in zip(stages, ways, strict=True) if its == way for step in stage.part.steps
        ]
        yield f"{way}: {_summary(steps)}"
    problems = dict.fromkeys((stage.problem, _summary(stage.part.steps)) for stage in stages if stage.problem)
    for problem, steps_run in problems:
        yield f"under eager vmap ({problem}): {steps_run}"
    yield from dict.fromkeys(note for stage in stages if stage.tuned and (note := stage.tuned.description))
    if not problems:
        yield "every op is batched by a rule"


def _summary(steps: list[Step]) -> str:
    counts = Counter(step.op.overloadpacket.__name__ for step in steps if not step.is_view)
    listed = [name if count == 1 else f"{count} x {name}" for name, count in counts.most_common(_MOST_OPS)]
    lines = list(
        dict.fromkeys(step.line for step in steps if step.line not in ("", UNKNOWN_LINE) and not step.is_view)
    )
    more = ["..."] if len(counts) > _MOST_OPS else []
    return (", ".join(listed + more) or "views only") + (
        f" ({', '.join(lines[:_MOST_OPS])})" if lines else ""
    )
