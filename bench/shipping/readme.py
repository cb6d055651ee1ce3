"""Writes the README of a shipped folder from its manifest. Users' text is escaped, so that it stays text."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bench.core import formats
from bench.core.errors import spell_shape
from bench.core.formats import escaped
from bench.data.steps import CONSTANTS_FILE
from bench.results.schema import Result
from bench.shipping.preprocessing import in_words
from bench.shipping.programs import Program

README = "README.md"
Json = Mapping[str, Any]
_EXAMPLES = {
    "PICTURE": "photo.jpg other.png",
    "FOLDER": "frames/",
    "TEXT": '"A text to read." longer.txt',
    "QUESTION CONTEXT": '"Who wrote it?" context.txt',
    "QUERY PASSAGE": '"A query" "One passage." "Another passage."',
    "SOUND": "speech.wav",
    "FILE": "inputs.npz",
}


def readme_of(result: Result, manifest: Json, program: Program | None, notes: Iterable[str]) -> bytes:
    """`notes` say what the folder lacks."""
    net = result.workload
    weights = " Its weights are seeded, so its answers mean nothing." if net.is_seeded else ""
    runtime = escaped(f"{result.backend.name} {result.backend.version}")
    parts = [
        f"# {escaped(net.name)}",
        f"`{manifest['engine']}` is {escaped(net.title)} in {escaped(result.precision)}, built for "
        f"{runtime} on {escaped(result.device.hardware)}.{weights}",
        *_section("Objections", _objections(manifest)),
        *map(escaped, notes),
        *_section("Running it", _running(program) if program else ()),
        *_section("Inputs", _inputs(manifest, program)),
        *_section("What was measured", _measured(result, manifest)),
    ]
    return "\n\n".join(map(_filled, parts)).rstrip().encode(errors="replace") + b"\n"


def _section(title: str, parts: Iterable[str]) -> list[str]:
    found = list(filter(None, parts))
    return [f"## {title}", *found] if found else []


def _filled(part: str) -> str:
    is_prose = "\n" not in part and not part.startswith(("#", "- ", "1. "))
    return textwrap.fill(part, 110, break_long_words=False, break_on_hyphens=False) if is_prose else part


def _objections(manifest: Json) -> Iterator[str]:
    if manifest["objections"]:
        yield "It was handed over with `--force`, in spite of these."
        yield "\n".join(f"- {escaped(text)}" for text in manifest["objections"])


def _running(program: Program) -> Iterator[str]:
    example = _EXAMPLES[program.usage]
    commands = [program.install_line, "python run.py --check", f"python run.py {example}"]
    yield "\n".join(["```sh", *commands, "```"])
    yield program.runtime.note
    if program.runtime.needs_its_release:
        yield "The engine loads only on the same release of its runtime, and on the same kind of chip."
    yield (
        f"`run.py` takes {program.items}, and prints each one's answer, or with `--json` a list of them. "
        "It runs from any folder, on any Python from 3.6 that its libraries support. "
        "Your own program can import it, and call "
        "`Model().predict` with a list of items, each as bytes."
    )
    if program.takes == "text":
        yield "A word that ends in `.txt` names a file. For `predict`, an item is a JSON list of texts."
    if program.result.workload.generates:
        yield "Each new token is the one with the largest logit, as when it was measured."
    if program.plan and program.has_classes:
        labels = program.plan["labels"]
        yield (
            f"`{labels}` lists the classes' names."
            if labels
            else "Nothing named its classes, so it prints numbers."
        )
    yield (
        "`--check` tests the files' hashes, runs a stored seeded input, and compares the outputs with stored "
        "ones. It exits with 0 if they match, with 1 if anything is wrong, and with 2 if none are stored."
    )


def _inputs(manifest: Json, program: Program | None) -> Iterator[str]:
    if program and not program.result.workload.generates:
        rows = ["| Input | Type | Shape |", "|---|---|---|"]
        for name, port in program.ports.items():
            shapes = " to ".join(dict.fromkeys(spell_shape(port[end]) for end in ("least", "most")))
            rows.append(f"| {escaped(name)} | {escaped(port['dtype'] or formats.MISSING)} | {shapes} |")
        yield "\n".join(rows)
    entry = manifest["preprocessing"] or {}
    if "order" in entry:
        yield "A picture becomes an input in these steps."
        yield "\n".join(f"{number}. {text}" for number, text in enumerate(in_words(entry), 1))
    elif processor := entry.get("processor"):
        named = escaped(f"{processor.get('name')} of {processor.get('library')}")
        yield f"Pictures are prepared by {named}, with the settings in `engine.json`."
    if program:
        yield from _other_steps(program)


def _other_steps(program: Program) -> Iterator[str]:
    if not program.plan and program.result.workload.generates:
        yield "Give an .npy file with a prompt's tokens, or with whatever else the encoder reads."
    elif not program.plan:
        yield "Give an .npz file with an array for each input, or an .npy file if there is only one input."
    steps = program.steps["before"]
    calls = [call for step in steps for call in (step, *step["setup"].values())]
    settings = {name: value for call in calls for name, value in call["settings"].items()}
    if settings.get("upright"):
        yield "A picture is first turned as its EXIF data says, and the answer is for the turned picture."
    if program.takes == "text":
        words = "A text is split into tokens by `tokenizer.json`."
        if program.token_limit:
            words += f" One of over {program.token_limit} tokens is cut, with a warning."
        elif program.plan and program.plan["passes"] and "overlap" in settings:
            words += f" One of over {settings['length']} tokens is read in windows."
        if settings.get("prompt"):
            words += f' "{escaped(settings["prompt"])}" is put before it.'
        yield words + (" No chat template is applied." if program.result.workload.generates else "")
    if program.takes == "sound":
        yield f"A sound's channels are averaged, and it is resampled to {settings['rate']} samples a second."
    if any(call.get("file") == CONSTANTS_FILE for call in calls):
        yield "The inputs that do not depend on the item have the values in `constants.npz`, as in the run."


def _measured(result: Result, manifest: Json) -> Iterator[str]:
    lines, accuracy = [], result.accuracy
    if generation := result.generation:
        first, rate = map(formats.significant, (generation.first_token_ms, generation.tokens_per_second))
        lines.append(f"The first token took {first} ms, and then it wrote {rate} tokens a second.")
    elif result.timing.median_ms:
        median = formats.significant(result.timing.median_ms)
        lines.append(f"The engine alone took {median} ms for a batch of {result.batch}, at the median.")
    if result.pipeline:
        lines.append(
            f"From a file's bytes to the answer it took {formats.significant(result.pipeline.median_ms)} ms."
        )
    if accuracy.error is not None:
        lines.append(
            f"The verdict is {accuracy.verdict}. Its error against {escaped(accuracy.reference or '')} "
            f"was {accuracy.error:.2g}, and {accuracy.tolerance or 0:.2g} is allowed."
        )
    else:
        lines.append(f"The verdict is {accuracy.verdict}.")
    for data in manifest["scores"]:
        for name, metric in list(data["metrics"].items())[:1]:
            ours, theirs = (
                formats.score(metric[side], metric["unit"], name=name) for side in ("value", "reference")
            )
            against = "" if metric["reference"] is None else f", against {theirs} for the reference"
            lines.append(escaped(f"On {data['data']}, its {formats.metric_title(name)} was {ours}{against}."))
    yield "\n".join(f"- {line}" for line in lines)
    yield "`engine.json` describes the engine, and `result.json` has every figure. This command measured it:"
    yield "\n".join(f"    {line}" for line in result.command.splitlines()) + "\n" if result.command else ""
