"""A schedule's sweeps and loops as C statements, on the array `memory`."""

from collections.abc import Iterator

from physzoo.compile.schedule import Loop, Slot, Sweep


def schedule_lines(steps: list[Sweep | Loop], prefix: str, depth: int = 1) -> Iterator[str]:
    indent = "    " * depth
    for step in steps:
        if isinstance(step, Loop):
            yield f"{indent}for (int i{depth} = 0; i{depth} < {step.most}; ++i{depth}) {{"
            yield from schedule_lines(step.body, prefix, depth + 1)
            yield f"{indent}    if (memory[{step.done.start}] != 0) break;"
            yield f"{indent}}}"
            continue
        vectors = step.routine.inputs | step.routine.outputs
        places = (_address(step.slots[name], step.rows > 1) for name in vectors)
        span = f"{step.rows - 1}; k >= 0; --k" if step.backward else f"0; k < {step.rows}; ++k"
        loop = f"for (int k = {span}) " * (step.rows > 1)
        yield f"{indent}{loop}{prefix}_{step.name}({', '.join(places)});"


def _address(slot: Slot, has_rows: bool) -> str:
    return f"memory + {slot.start}" + f" + {slot.stride} * k" * (has_rows and slot.stride > 0)
