"""Writes run.py and check.py for a result, from its plan and its runtime."""

import inspect
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from bench.agent.backends.decoding import ENCODER
from bench.agent.errors import Failure
from bench.agent.libraries import LIBRARIES
from bench.agent.steps.plans import PACKAGES, chosen, function_of
from bench.core.sizes import NEW_TOKENS
from bench.results.schema import Result
from bench.shipping.decoders import file_of
from bench.shipping.linking import PROGRAM, Linker, literal, source_of, wrapped
from bench.shipping.runtimes import Runtime

RUN, CHECK = "run.py", "check.py"
Json = Mapping[str, Any]
_STEPS = "bench.agent.steps"
_MISSING = 'sys.exit(f"error: {error}. {INSTALL}")'
_ENDING = 'if __name__ == "__main__":\n    sys.exit(main())'
# What an item is called in the usage, and in a sentence.
_ITEMS = {
    "picture": ("PICTURE", "pictures"),
    "clip": ("FOLDER", "clips, each a folder of frames"),
    "text": ("TEXT", "texts"),
    "sound": ("SOUND", "sounds"),
    "array": ("FILE", ".npy or .npz files"),
}
# The function that prints a task's answer. Any other prints its arrays.
_PRINTERS = {
    "classification": "print_classes",
    "text-classification": "print_classes",
    "multi-label": "print_classes",
    "detection": "print_boxes",
    "segmentation": "print_shares",
    "token-classification": "print_entities",
    "ranking": "print_ranking",
    "question-answering": "print_text",
    "speech-recognition": "print_text",
}
_WITH_CLASSES = ("print_classes", "print_boxes", "print_shares")
# The tasks whose item is several texts: how many, or 0 for all that are given, and their usage.
_SEVERAL_TEXTS = {"question-answering": (2, "QUESTION CONTEXT"), "ranking": (0, "QUERY PASSAGE")}


@dataclass(frozen=True)
class Program:
    result: Result
    runtime: Runtime
    engine_file: str
    ports: Json  # each input's `dtype`, `batch_axis`, and `least` and `most` shape
    context: int | None  # the most tokens that a model which generates was made for
    plan: Json | None  # without one, the program takes the engine's inputs and gives its outputs

    @property
    def task(self) -> str:
        return str(self.plan["task"]) if self.plan else ""

    @property
    def takes(self) -> str:
        return str(self.plan["takes"]) if self.plan else "array"

    @property
    def usage(self) -> str:
        return _SEVERAL_TEXTS[self.task][1] if self.task in _SEVERAL_TEXTS else _ITEMS[self.takes][0]

    @property
    def items(self) -> str:
        return _ITEMS[self.takes][1]

    @property
    def has_classes(self) -> bool:
        return self._printer in _WITH_CLASSES

    @cached_property
    def steps(self) -> dict[str, list[Json]]:
        """The steps in the forms that --pipeline timed, or else in those that need the fewest libraries."""
        stages = self.result.pipeline.stages if self.result.pipeline else []
        names = {one.module: one.name for one in LIBRARIES}

        def timed(step: dict[str, Any]) -> Json:
            used = " ".join(stage.library or "" for stage in stages if stage.name == step["stage"])
            with suppress(Failure):
                if stages:
                    return chosen(step, lambda module: names.get(module, module) in used)
                return chosen({**step, "faster": []}, lambda module: module != "cv2")
            return step

        plan = self.plan or {}
        steps = {side: plan.get(side, []) for side in ("before", "after")}
        steps["generate"] = list(filter(None, [plan.get("generate")]))
        return {side: list(map(timed, own)) for side, own in steps.items()}

    @property
    def _modules(self) -> list[str]:
        return sorted({module for side in self.steps.values() for step in side for module in step["needs"]})

    @property
    def install_line(self) -> str:
        # A quicker decoder leaves unusual pictures to Pillow.
        modules = dict.fromkeys([*self._modules, *(["PIL"] if self.takes in ("picture", "clip") else [])])
        packages = [
            "numpy",
            *self.runtime.packages,
            *(PACKAGES.get(module, module) for module in modules),
        ]
        return shlex.join(["pip", "install", *packages])

    def fits_the_steps(self) -> bool:
        """Returns whether this release still has the plan's steps, with the same settings."""
        try:
            for step in (step for side in self.steps.values() for step in side):
                for call in (step, *step["setup"].values()):
                    inspect.signature(function_of(call["function"])).bind_partial(**call["settings"])
        except (AttributeError, ImportError, LookupError, TypeError):
            return False
        return True

    @cached_property
    def files(self) -> dict[str, bytes]:
        """run.py, and any module that its runtime needs beside it."""
        copied = {name: source_of(module).encode() for name, module in self.runtime.copied.items()}
        return {RUN: self._run().encode(), **copied}

    def check(self, files: Mapping[str, str], graphs: Mapping[str, str], why_none: str) -> bytes:
        """Returns check.py, which holds the files to these hashes. `why_none` is set if it has no outputs."""
        settings = {"FILES": files, "GRAPHS": graphs, "WHY_NONE": why_none}
        linker = Linker(settings | {"GENERATES": self.result.workload.generates})
        linker.add(f"{PROGRAM}.check", "check")
        return linker.program("The test behind `python run.py --check`.").encode()

    @property
    def token_limit(self) -> int | None:
        """The length at which the tokenizer cuts a text, if it does."""
        for step in self.steps["before"]:
            if step["function"].endswith(".tokenize"):
                return cast(int | None, step["setup"]["tokenizer"]["settings"].get("length"))
        return None

    @property
    def _generating(self) -> Json:
        return self.steps["generate"][0]["settings"] if self.steps["generate"] else {}

    @property
    def _printer(self) -> str:
        return "print_text" if self.steps["generate"] else _PRINTERS.get(self.task, "print_outputs")

    def _run(self) -> str:
        forms = dict.fromkeys(("Engine", "Decoder"), self.runtime.module) | dict(self.runtime.forms)
        parts = {name: (f"{PROGRAM}.{module}", name) for name, module in forms.items()}
        parts["print_answer"] = f"{PROGRAM}.printing", self._printer
        if self.takes in ("text", "clip"):
            parts["read_item"] = f"{PROGRAM}.reading", f"read_{self.takes}_item"
        if self.result.workload.generates:
            parts["Model"] = f"{PROGRAM}.generating", "Model"
        linker = Linker(self._settings(), parts)
        if self.plan:
            linker.define("Model", self._model())
        linker.add(f"{PROGRAM}.settings", "INSTALL")
        for module in self._modules:
            linker.require(module)
        for name in ("Model", "main"):
            linker.add(f"{PROGRAM}.main", name)
        text = linker.program(f"Runs the engine in this folder on {self.items}.", _ENDING, _MISSING)
        for usual, own in self.runtime.renamed.items():
            text = text.replace(f"\n    {usual}\n", f"\n    {own}\n")
        return text

    def _settings(self) -> dict[str, Any]:
        result, parts = self.result, self.result.engine.parts or {}
        return {
            "INSTALL": f"Run `{self.install_line}`. {self.runtime.note}".strip(),
            "MEASURED_ON": f"{result.backend.name} {result.backend.version} on {result.device.hardware}",
            "ITEM": self.usage,
            "ENGINE": self.engine_file,
            "ENCODER": ENCODER in parts and file_of(ENCODER, parts[ENCODER].file_type),
            "BATCH": self._batch[1],
            "IS_BATCHED": self._batch[1] > 1,
            "ROWS": result.batch,
            "INPUTS": self.ports,
            "OUTPUTS": result.workload.outputs,
            "THREADS": result.thread_count,
            "TEXTS": _SEVERAL_TEXTS.get(self.task, (1,))[0],
            "FRAMES": self.steps["before"] and self.steps["before"][0]["settings"].get("frames"),
            "LEAST_SCORE": 0.25,
            "TAKES_TEXTS": self.takes == "text",
            "TAKES_PAIRS": self.takes == "text" and self._printer == "print_classes",
            "NEW_TOKENS": self._generating.get("new_tokens")
            if self.plan
            else (result.workload.dims or {}).get(NEW_TOKENS),
            "FIRST_TOKENS": result.engine.first_tokens,
            "CAPACITY": self.context,
            "IS_FROM_ELSEWHERE": bool(result.engine.built_elsewhere),
            **self.runtime.settings,
        }

    @property
    def _batch(self) -> list[int]:
        """The least and the most items that `predict` takes."""
        if self.result.workload.generates or not self.plan:
            return [1, 1]
        for port in self.ports.values():
            if (axis := port["batch_axis"]) is not None and port["least"][axis] != port["most"][axis]:
                return [port["least"][axis], port["most"][axis]]
        return [self.result.batch] * 2

    @property
    def _has_open_sizes(self) -> bool:
        """Whether an item might get a size that the engine does not take."""
        return any(
            least != most and axis != port["batch_axis"]
            for port in self.ports.values()
            for axis, (least, most) in enumerate(zip(port["least"], port["most"], strict=True))
        )

    def _model(self) -> str:
        """Returns a module whose class `Model` calls the plan's steps one after another."""
        assert self.plan
        writer, labels = _Calls(), self.plan["labels"]
        least, most = self._batch
        count = f"up to {most} items" if most > 1 else "one item"
        body = [f'"""Takes a list with the bytes of {count}, and returns a list of the answers."""']
        filling = f" + items[-1:] * ({least} - len(items))  # the last item fills the batch"
        body += ["batch = items" + (filling if least > 1 else "")]
        answers = "batch[: len(items)]" if least > 1 else "batch"
        if any(step["noted"] for side in self.steps.values() for step in side):
            body.append("notes = [{} for _ in batch]  # what a step finds out about an item, for later steps")
        for step in self.steps["before"]:
            # --pipeline cuts a prompt to the length that was timed, but a user's prompt is read whole.
            is_a_prompt = step["function"].endswith(".tokenize_prompt")
            body += writer.lines([step], {"length": "sys.maxsize"} if is_a_prompt else {})
            if step["function"].endswith(".tokenize") and self.token_limit:
                body.append(f"warn_of_long_texts(batch, {self.token_limit})")
        inputs = "require_sizes({})" if self._has_open_sizes else "{}"
        made = ["self.decoder = Decoder()" if self.result.workload.generates else "self.engine = Engine()"]
        if "new_tokens" in self._generating:
            made.append("self.new_tokens = NEW_TOKENS")
            more = {"decoder": "Greedy(self.decoder, self.new_tokens)", "new_tokens": "self.new_tokens"}
            body += writer.lines(self.steps["generate"], more)
        elif self._generating:
            decoder = f"Greedy(self.decoder, {literal(self._generating['rules']['context'])})"
            body += writer.lines(self.steps["generate"], {"decoder": decoder})
        elif self.plan["passes"]:
            body.append(f"batch = [self.engine.run({inputs.format('inputs')}) for inputs in batch]")
        else:
            body.append(f"batch = self.engine.run({inputs.format('batch')})")
        body += writer.lines(self.steps["after"])
        answer = "with_shares(answer)" if self._printer == "print_shares" else "answer"
        if self.has_classes:
            body.append(f"return [with_labels({answer}, self.labels) for answer in {answers}]")
            read = f'json.loads((FOLDER / {literal(labels)}).read_text("utf-8-sig"))'
            made.append(f"self.labels = {read}" if labels else "self.labels = []  # the classes' names")
        else:
            body.append(f"return {answers}")
        lines = [
            "import json",
            "import sys",
            "from .reading import warn_of_long_texts",
            "from .main import require_sizes",
            "from .generating import Greedy",
            "from .onnxruntime_engine import Decoder, Engine",
            "from .printing import with_labels, with_shares",
            "from .settings import FOLDER, NEW_TOKENS",
            *writer.imports,
            "class Model:",
            "    def __init__(self):",
            *_indented([*made, *writer.made.values()]),
            "",
            "    def predict(self, items):",
            *_indented(body),
        ]
        return "\n".join(lines)


def _indented(lines: list[str]) -> list[str]:
    return [line if line.startswith(" ") else _BODY + line for line in lines]


_BODY = " " * 8


class _Calls:
    """Writes the calls of steps, and gathers their imports and the arguments that are made once."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.made: dict[str, str] = {}
        self._attributes: dict[str, str] = {}

    def lines(self, steps: list[Json], code: Mapping[str, str] = {}) -> Iterator[str]:
        """`code` has arguments that are written as they are, in place of any setting of that name."""
        for step in steps:
            made = [f"{name}=self.{self._attribute(name, setup)}" for name, setup in step["setup"].items()]
            name, keywords = self._name(step), [*made, *_keywords(step, code)]
            if not step["each"]:
                given = ["batch", "notes"] if step["noted"] else ["batch"]
                yield wrapped(f"{_BODY}batch = {name}(", given + keywords, ")")
            elif step["noted"]:
                ending = ") for item, note in zip(batch, notes)]"
                yield wrapped(f"{_BODY}batch = [{name}(", ["item", "note", *keywords], ending)
            else:
                yield wrapped(f"{_BODY}batch = [{name}(", ["item", *keywords], ") for item in batch]")

    def _attribute(self, name: str, setup: Json) -> str:
        key = json.dumps(setup, sort_keys=True)
        if key not in self._attributes:
            own = self._attributes[key] = f"{name}{len(self.made)}" if name in self.made else name
            file = [f"(FOLDER / {literal(setup['file'])}).read_bytes()"] if setup["file"] else []
            self.made[own] = wrapped(
                f"{_BODY}self.{own} = {self._name(setup)}(", file + _keywords(setup), ")"
            )
        return self._attributes[key]

    def _name(self, call: Json) -> str:
        module, _, name = str(call["function"]).rpartition(".")
        self.imports.append(f"from {_STEPS}.{module} import {name}")
        return name


def _keywords(call: Json, code: Mapping[str, str] = {}) -> list[str]:
    values = {name: literal(value) for name, value in call["settings"].items()} | dict(code)
    return [f"{name}={value}" for name, value in values.items()]
