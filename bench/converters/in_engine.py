"""Works out which steps --in-engine moves into an engine, and how such an engine is then fed and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bench.agent.steps import classes, normalizing
from bench.check.reference import Runner
from bench.check.verdict import TOLERANCES
from bench.core.errors import BenchError
from bench.core.graph import Array, Graph, Shape
from bench.core.options import FULL_WIDTH, PIXELS, TOP_K, BuildOptions
from bench.data.pixels import Normalizing
from bench.data.recipe import CHANNEL_COUNTS, has_channels_last
from bench.data.steps import Step, StepPlan, for_each_answer, on_batch
from bench.precision.edges import TOP_CLASSES, TOP_SCORES, with_pixel_input, with_top_classes
from bench.tasks.classification import TOP
from bench.tasks.outputs import class_output, holds_logits
from bench.workloads.references import Expected
from bench.workloads.workload import Workload

_MOST_GREY_LEVELS = 0.25  # by which a library's own arithmetic may miss a pixel's value


class CannotMove(BenchError):
    def __init__(self, step: str, cause: str) -> None:
        super().__init__(f"--in-engine {step} cannot apply, since {cause}")


@dataclass(frozen=True)
class InEngine:
    """The steps that an engine does itself. With none, each method leaves its argument as it is."""

    pixels: Normalizing | None = None
    scores: str | None = None  # the output whose best classes the engine finds
    count: int = 0
    are_logits: bool = False

    def graph(self, graph: Graph) -> Graph:
        graph = with_pixel_input(graph, self.pixels) if self.pixels else graph
        return with_top_classes(graph, self.scores, self.count, self.are_logits) if self.scores else graph

    def input_shape(self, name: str, shape: Shape) -> Shape:
        return self.pixels.shape_of_pixels(shape) if self.pixels and name == self.pixels.name else shape

    def require_steps(self, plan: StepPlan) -> None:
        if self.pixels and not any(step.calls(normalizing.normalize) for step in plan.before):
            raise CannotMove(PIXELS, "its items are not pictures")
        if self.scores and not any(map(self._finds_top_classes, plan.after)):
            raise CannotMove(TOP_K, f"the answers of the task {plan.task} are not its best classes")

    def plan(self, plan: StepPlan) -> StepPlan:
        """Returns the plan without the steps that the engine does."""
        if self.pixels:
            InEngine(self.pixels).require_steps(plan)
            stack = on_batch("stack", normalizing.stack_pixels, name=self.pixels.name)
            before = [stack if step.calls(normalizing.normalize) else step for step in plan.before]
            plan = replace(plan, before=before)
        if any(map(self._finds_top_classes, plan.after)):  # the other outputs remain for any other task
            names = {"classes": TOP_CLASSES, "scores": TOP_SCORES}
            after = for_each_answer([*names.values()], classes.found_classes, **names).after
            plan = replace(plan, after=after)
        return plan

    def _finds_top_classes(self, step: Step) -> bool:
        return step.calls(classes.top_classes) and step.settings["output"] == self.scores

    def fed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the engine's inputs for the network's, which must have been made from pixels."""
        if not self.pixels:
            return dict(inputs)
        exact = self.pixels.undone(inputs[self.pixels.name])
        pixels = np.ascontiguousarray(np.rint(exact).clip(0, 255), np.uint8)
        if not np.abs(exact - pixels).max() <= _MOST_GREY_LEVELS:
            raise CannotMove(PIXELS, "an item's tensor is not made of normalised pixels. Leave it out")
        return {**inputs, self.pixels.name: pixels}

    def fault(self, outputs: Mapping[str, Array], precision: str) -> str | None:
        """Says why the top classes are not those of the engine's own scores. Any may win a tie."""
        if not self.scores or self.scores not in outputs:
            return None
        every = outputs[self.scores].reshape(len(outputs[self.scores]), -1)
        found, scores = outputs.get(TOP_CLASSES), outputs.get(TOP_SCORES)
        if found is None or scores is None or not found.shape == scores.shape == (len(every), self.count):
            return f'the engine lacks "{TOP_CLASSES}" or "{TOP_SCORES}", or gives them in another shape'
        tolerance = TOLERANCES[precision if precision in FULL_WIDTH else "fp16"]
        for row, (own, places) in enumerate(zip(every, found.astype(np.int64), strict=True)):
            wanted = classes.top_classes({self.scores: own}, self.scores, self.count, self.are_logits)
            if wanted["classes"][0] < 0:  # the check and the task report NaN themselves
                continue
            are_classes = len(set(places)) == self.count and 0 <= places.min() <= places.max() < len(own)
            if not (are_classes and np.allclose(own[places], own[wanted["classes"]], tolerance, 1e-7)):
                return f'row {row} of "{TOP_CLASSES}" does not hold the best classes of "{self.scores}"'
            if not np.allclose(scores[row], wanted["scores"], tolerance, tolerance / 10):
                return f'row {row} of "{TOP_SCORES}" does not hold the probabilities of those classes'
        return None

    def runner(self, engine: Runner, precision: str) -> Runner:
        """Returns what runs the engine on the network's own inputs, as a task gives them."""
        return _OnNetworkInputs(engine, self, precision) if self.pixels or self.scores else engine


@dataclass(frozen=True)
class _OnNetworkInputs:
    engine: Runner
    steps: InEngine
    precision: str

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self.engine.infer(self.steps.fed(inputs))
        if fault := self.steps.fault(outputs, self.precision):
            raise BenchError(f"on real items, {fault}. Leave out --in-engine {TOP_K}.")
        return {name: values for name, values in outputs.items() if name not in (TOP_CLASSES, TOP_SCORES)}


def steps_in_engine(workload: Workload, options: BuildOptions) -> InEngine:
    """Raises CannotMove if the network has no such steps, or none that an engine can do."""
    found = InEngine(_normalizing_of(workload, options) if PIXELS in options.in_engine else None)
    if TOP_K not in options.in_engine:
        return found
    try:
        output, count = class_output(workload)
    except BenchError:
        raise CannotMove(TOP_K, "no one output has a score for each class") from None
    if workload.summary().outputs.keys() & {TOP_CLASSES, TOP_SCORES}:
        raise CannotMove(TOP_K, f'an output is called "{TOP_CLASSES}" or "{TOP_SCORES}" already')
    return replace(found, scores=output, count=min(TOP, count), are_logits=holds_logits(workload, output))


def _normalizing_of(workload: Workload, options: BuildOptions) -> Normalizing:
    pictures = {
        name: spec
        for name, spec in workload.summary().inputs.items()
        if len(spec.shape) == 4 and spec.batch_axis == 0 and np.dtype(spec.dtype).kind == "f"
        if has_channels_last(spec) or spec.shape[1] in CHANNEL_COUNTS
    }
    if len(pictures) != 1:
        raise CannotMove(PIXELS, "it needs one input of pictures in floats")
    ((name, spec),), recipe = pictures.items(), workload.recipe
    if not recipe:
        raise CannotMove(PIXELS, "nothing says how its pictures are normalised. Give --preprocess")
    channels, image = spec.shape[3 if has_channels_last(spec) else 1], workload.mean_image
    mean = (recipe.mean or (0.0,)) if image is None else image.ravel()
    std = recipe.std or (1.0,)
    causes = {
        "only its library knows how its pictures are normalised": not recipe.has_steps,
        "its pictures are padded after they are normalised": recipe.resize == "fit",
        "its mean or deviation is not one value for each channel": not {len(mean), len(std)} <= {1, channels},
        "the outputs in --reference are for other inputs than pixels": isinstance(workload.outside, Expected),
        "--option gives its input another type or layout": options.chosen.keys()
        & {"input_type", "input_layout"},
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        raise CannotMove(PIXELS, cause)
    return Normalizing(
        name=name,
        mean=tuple(np.resize(mean, channels).tolist()),
        scale=recipe.scale,
        std=tuple(np.resize(std, channels).tolist()),
        is_bgr=recipe.channels == "BGR" and channels == 3,
        has_channels_last=has_channels_last(spec),
    )
