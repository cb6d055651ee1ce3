"""The quantiser of a decoder's weights, apart from any runtime."""

from types import SimpleNamespace

import numpy as np
import pytest

import bench
from bench.converters.base import NotConvertible
from bench.core.errors import BenchError
from tests.support.generators import saved_generator
from tests.support.speech import saved_whisper


@pytest.fixture
def weights(torch):
    from bench.precision import weights

    torch.manual_seed(0)
    return weights


def quantized(folder, precision="int4", progress=lambda done, total: None, **chosen):
    from bench.converters.decoders.quantizing import quantized_weights

    workload, options = bench.load_workload(folder), SimpleNamespace(chosen=chosen)
    variant = SimpleNamespace(workload=workload, precision=precision, options=options)
    return workload.generator, quantized_weights(variant, progress)


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_nearest_integer_is_within_a_step(torch, weights, bits, is_symmetric):
    matrix = torch.randn(6, 96)
    matrix[0], matrix[1], matrix[2] = 0, matrix[1].abs(), -3
    found = weights.quantized_matrix(matrix, weights.Grid(bits, 32, is_symmetric))
    steps = np.abs(found.dequantized() - matrix.numpy()) / np.abs(found.scales).repeat(32, axis=1)
    assert steps.max() <= 1 and steps[3:].mean() == pytest.approx(0.25, abs=0.04)
    assert found.integers.max() == 2**bits - 1 and found.is_symmetric == is_symmetric


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_fitting_keeps_the_outputs_closer_on_inputs_that_it_has_not_seen(torch, weights, is_symmetric):
    mixing = torch.randn(160, 160) * 0.95 ** torch.arange(160)[:, None]
    mixing[:, 7] = 0  # an input that is never used
    seen, unseen = torch.randn(2, 2000, 160) @ mixing
    matrix, grid = torch.randn(40, 160), weights.Grid(4, 32, is_symmetric)
    matrix[3] = 0

    def error(fit):
        rounded = torch.from_numpy(weights.quantized_matrix(matrix, grid, fit).dequantized())
        return (unseen @ (rounded - matrix).T).norm()

    assert error(weights.Fit.of(seen.T @ seen)) < 0.6 * error(None)
    assert error(weights.Fit.of(torch.zeros(160, 160))) < 1.1 * error(None)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_trained_model_is_fitted_once_and_comes_closer_than_by_plain_rounding(torch, kind):
    from bench.frontends.torch.linear_layers import linear_layers

    folder, calls = saved_generator(kind, with_weights=True), []
    generator, fitted = quantized(folder)
    _, nearest = quantized(folder, scheme="nearest-symmetric")
    assert fitted.quantization.method == "gptq-symmetric" and fitted.quantization.items > 4000
    assert fitted.step_bytes == nearest.step_bytes and nearest.quantization.items == 0
    assert {own.bits for path, own in fitted.layers.items() if path.startswith("encoder.")} <= {8}
    rows = torch.tensor([generator.read_tokenizer()("Words that no weight was fitted to. " * 3).input_ids])
    inputs = {"input_ids": rows} | ({"decoder_input_ids": rows} if kind == "t5" else {})

    def error(found):
        model = generator.copy()
        for path, layer in linear_layers(model).items():
            layer.weight = torch.nn.Parameter(torch.from_numpy(found.layers[path].dequantized()))
        return (model(**inputs).logits - generator.model(**inputs).logits).norm()

    assert error(fitted) < 0.95 * error(nearest)
    _, again = quantized(folder, progress=lambda *call: calls.append(call))
    assert again.quantization == fitted.quantization and not calls


def test_a_large_model_s_inputs_are_summed_in_several_rounds(torch, monkeypatch):
    from bench.converters.decoders import activations

    model = bench.load_workload(saved_generator(intermediate_size=512)).generator.copy()
    batches, calls = [{"input_ids": torch.arange(40).reshape(2, 20)}], []
    groups = activations.sibling_layers(model, batches[0])
    assert [len(paths) for paths in groups] == [3, 1, 2, 1] * 2 + [1]
    at_once = list(activations.input_products(model, groups, batches, lambda *call: None))
    monkeypatch.setattr(activations, "_MIN_ROUND_VALUES", 1)
    in_rounds = list(activations.input_products(model, groups, batches, lambda *call: calls.append(call)))
    assert len(calls) == 3
    assert all(torch.equal(one, other) for (_, one), (_, other) in zip(at_once, in_rounds, strict=True))


def test_a_layer_takes_a_smaller_group_or_is_left_out_if_the_size_does_not_divide_its_inputs(torch):
    _, found = quantized(saved_generator(intermediate_size=100), group_size="128")
    assert {matrix.group_size for matrix in found.layers.values()} == {64}
    assert found.quantization.kept_layers == [f"model.layers.{index}.mlp.down_proj" for index in (0, 1)]
    with pytest.raises(NotConvertible, match="a multiple of 16"):
        quantized(saved_generator("gpt2", n_embd=20, n_inner=20))


def test_the_scheme_of_another_runtime_is_not_taken_for_one_of_ours(torch):
    with pytest.raises(NotConvertible, match="it has no scheme q4_0"):
        quantized(saved_generator(), scheme="q4_0")


def test_the_last_layers_and_the_first_rows_of_the_head_have_8_bits(torch):
    from bench.converters.decoders.quantizing import with_common_rows

    generator, found = quantized(saved_generator(num_hidden_layers=10))
    assert [path for path, own in found.layers.items() if own.bits == 8] == ["model.layers.9.mlp.down_proj"]
    finer = with_common_rows(found, generator)
    rows = finer.common_rows["lm_head"].dequantized()
    np.testing.assert_allclose(rows, generator.model.lm_head.weight[:36].detach(), atol=0.005)
    assert finer.step_bytes == found.step_bytes + rows.size // 2


def test_the_decoder_of_a_model_that_hears_is_fitted_to_the_text(torch, tmp_path, monkeypatch):
    from bench.converters.decoders import activations

    folder, text = saved_whisper(), tmp_path / "text.txt"
    _, nearest = quantized(folder, scheme="nearest-symmetric")
    monkeypatch.setattr(activations, "CALIBRATION_TEXT", text)
    text.write_text("")
    with pytest.raises(BenchError, match=r"no token .* scheme=nearest"):
        quantized(folder)
    text.write_text("<|0.10|><|0.20|><|0.40|>" * 20)  # its tiny tokenizer can read no words
    _, fitted = quantized(folder)
    assert fitted.quantization.method == "gptq-symmetric" and fitted.quantization.items > 60
    for path, matrix in fitted.layers.items():
        is_same = np.array_equal(matrix.scales, nearest.layers[path].scales)
        assert is_same == path.startswith(
            ("model.encoder.", *(f"model.decoder.layers.0.encoder_attn.{n}" for n in "kv"))
        )
