"""Decides which of a run's models generate, and gives them their numbers of tokens."""

from collections.abc import Sequence
from itertools import product

from bench.core.errors import BenchError
from bench.core.sizes import MAX_COMBINATIONS, NEW_TOKENS, PROMPT_TOKENS
from bench.workloads.workload import Workload

_GENERATING_TASKS = ("text-generation", "prompts", "speech-recognition")  # the data chooses among them


def why_one_pass(workload: Workload) -> str | None:
    """Names the option that makes a model run in one pass although it can generate."""
    options, task = workload.options, workload.source.loading.task
    causes = {
        "--dim": options.dims,
        "--input-shape": options.input_shapes,
        "--output": options.outputs,
        "--input": workload.given,
        f"--task {task}": task not in (None, *_GENERATING_TASKS),
        "its engine file": workload.engine and not workload.engine.gguf,
    }
    is_able = workload.frontend.generator and not workload.generates
    return next((flag for flag, given in causes.items() if given), None) if is_able else None


def generating(
    workloads: Sequence[Workload], prompt_tokens: Sequence[int], new_tokens: Sequence[int]
) -> list[Workload]:
    """Returns the workloads, with each that can generate at every combination of these numbers."""
    if len(prompt_tokens) * len(new_tokens) > MAX_COMBINATIONS:
        raise BenchError(
            f"--prompt-tokens and --new-tokens give over {MAX_COMBINATIONS} combinations. Give fewer."
        )
    asked, found = {PROMPT_TOKENS: prompt_tokens, NEW_TOKENS: new_tokens}, list[Workload]()
    for workload in workloads:
        if not workload.frontend.generator or why_one_pass(workload):
            found.append(workload)
            continue
        usual = workload.generator.sizes | dict(workload.options.dims)
        for values in product(*(asked[name] or [size] for name, size in usual.items())):
            found.append(workload.at_sizes(dict(zip(usual, values, strict=True))))
    for name in (name for name, values in asked.items() if values):
        if not any(name in workload.options.dims for workload in found):
            raise BenchError(_why_unused(f"--{name.replace('_', '-')}", found))
    return found


def _why_unused(flag: str, workloads: Sequence[Workload]) -> str:
    if cause := next(filter(None, map(why_one_pass, workloads)), None):
        return f"{flag} is for generating, but {cause} asks for one pass. Leave one of them out."
    if any(workload.generates for workload in workloads):
        return f"{flag} is for a model that reads text, and these read sounds or pictures. Leave it out."
    return f"{flag} is for a model of transformers that generates, and this run has none. Leave it out."
