"""The frontend of a model that generates, at one length of prompt and of answer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bench.agent.backends.decoding import ENCODER_INPUT, TOKENS
from bench.core.errors import BenchError
from bench.core.net import Input, Summary
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS
from bench.frontends.base import Frontend, Source

if TYPE_CHECKING:
    from bench.frontends.torch.frontend import TorchFrontend
    from bench.frontends.torch.generator import Generator


class GenerationFrontend(Frontend):
    """It has no graph, since each runtime has its own converter for a decoder."""

    format = reference_name = "pytorch"
    title = "a model that generates"
    holds_its_weights = False
    gets_its_own_weights = generates = True
    generator: "Generator"

    def __init__(self, whole: "TorchFrontend", source: Source) -> None:
        assert whole.generator
        self.whole, self.generator = whole, whole.generator
        self.card, self.is_seeded, self.revision = whole.card, whole.is_seeded, whole.revision
        self.is_identified_by_its_hash = whole.is_identified_by_its_hash
        self.size_names = list(self.generator.sizes)
        self._sizes = self.generator.sizes | dict(source.options.dims)
        self._require_context()

    def _require_context(self) -> None:
        generator, prompt, new = self.generator, self._sizes.get(PROMPT_TOKENS, 0), self._sizes[NEW_TOKENS]
        # An encoder's prompt and its decoder's tokens each have the whole context.
        needed = max(prompt, len(generator.first_tokens) + new) if generator.has_encoder else prompt + new
        if generator.context and needed > generator.context:
            asked = (
                f"--prompt-tokens {prompt} and --new-tokens {new} need"
                if prompt
                else f"--new-tokens {new} needs"
            )
            raise BenchError(
                f"{generator.place}: {asked} {needed:,} positions, but its context has "
                f"{generator.context:,}. Give fewer tokens."
            )
        if new < 2:
            raise BenchError(f"{generator.place}: one new token has no speed. Give --new-tokens 2 or more.")

    def resized(self, source: Source) -> Any:
        return self.whole.resized(source)

    def summary(self, batch: int | None) -> Summary:
        generator, batch = self.generator, batch or 1
        if spec := generator.encoder_input:
            rows = replace(spec, shape=(batch, *spec.shape[1:]))
        else:
            rows = Input((batch, self._sizes[PROMPT_TOKENS]), "int64", whole_below=generator.vocabulary)
        inputs = {TOKENS: rows}
        if generator.has_encoder:
            inputs = {ENCODER_INPUT: rows, TOKENS: Input((batch, len(generator.first_tokens)), "int64")}
        outputs = {"tokens": (batch, self._sizes[NEW_TOKENS])}
        return Summary(batch, inputs, outputs, (), generator.parameters, self.whole.loading_warnings)

    def fingerprint(self) -> str:
        return self.whole.fingerprint()

    def may_give_nan(self, batch: int) -> bool:
        return False
