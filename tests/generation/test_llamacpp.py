"""llama.cpp's real library, converter and quantiser, on a tiny model that is converted once."""

import ctypes
import re
import shutil
from pathlib import Path

import pytest

import bench
from bench.agent.backends.c_headers import Headers, NotUnderstood
from bench.core.errors import BenchError
from bench.devices import link
from bench.devices.config import add_device
from tests.support.generators import generated, saved_generator
from tests.support.helpers import TINY, cli, write
from tests.support.shipped import assert_generates, run_py

TEXT = "The tide came in before noon, and the boats rose with it."


def with_a_known_tokenizer(folder):
    """Replaces the tokenizer with one of the kind that Llama 2 has, which llama.cpp can read."""
    import transformers
    from tokenizers import Tokenizer, decoders, models

    tokens = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "<s>",
        "</s>",
        "<unk>",
        *"abcdefghijklmnopqrstuvwxyz.,▁",
    ]
    numbers = {token: number for number, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(numbers, [], unk_token="<unk>", byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **marks).save_pretrained(folder)
    return folder


@pytest.fixture
def model(llamacpp):
    Path("text.txt").write_text(TEXT)
    return with_a_known_tokenizer(saved_generator(with_weights=True))


def run(workload, **keywords):
    return generated(workload, **{"device": "llamacpp", "data": "text.txt"} | keywords)


@pytest.fixture
def gguf_file(model):
    """The model in 4 bits, as a file that a user was given."""
    sha256 = run(model, precisions="int4").engine.sha256
    return Path(shutil.copy(next(Path(".cache/bench").rglob(f"{sha256}.graph")), "given.GGUF"))


def test_fp32_is_exact_in_every_row_and_writes_the_library_s_tokens(model):
    result = run(model, batches=3, threads=2)
    assert result.outcome == "pass", result.reason
    assert result.accuracy.error < 1e-5 and result.generation.matching_tokens == 8
    assert (result.threads, result.engine.file_type, result.quantization) == (2, "gguf", None)
    assert result.generation.step_bytes == 4 * bench.load_workload(model).generator.parameters
    bench.engine(result, "ship")
    generator = bench.load_workload(model).generator
    assert_generates(generator.model, generator.read_tokenizer(), TEXT)
    assert "set BENCH_LLAMACPP to the folder" in run_py(TEXT, BENCH_LLAMACPP="nowhere").stderr


def test_fewer_bits_give_a_smaller_file_and_a_larger_error(model):
    results = [run(model, precisions=precision) for precision in ("fp16", "bf16", "int8", "int4")]
    assert [result.outcome for result in results] == ["pass"] * 4
    errors, sizes = zip(*((result.accuracy.error, result.engine.bytes) for result in results), strict=True)
    assert list(errors) == sorted(set(errors)) and sizes[0] > sizes[2] > sizes[3]
    assert [(own.quantization.method, own.quantization.name) for own in results[2:]] == [
        ("q8_0", None),
        ("iq4_nl", "calibration.txt"),
    ]


def test_a_scheme_that_falls_back_on_more_bits_says_so(model):
    """K-quants need rows that are multiples of 256."""
    options = {"scheme": "Q4_K_M", "importance": False, "flash_attention": False}
    result = run(model, precisions="int4", options=options)
    assert (result.outcome, result.quantization.method, result.quantization.name) == ("pass", "q4_k_m", None)
    assert any(re.search(r"in q4_k_m its layers have [56]\.\d bits", words) for words in result.warnings)


def test_a_seeded_model_needs_no_tokenizer(llamacpp):
    result = generated(saved_generator("qwen3"), "llamacpp", precisions="int4")
    assert result.outcome == "pass", result.reason
    assert result.quantization.name is None


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize(
    "fault",
    [
        "self._step.positions.fill(position + 1)",
        # The last token's keys and values are dropped, and its position is used again.
        "position = self._first.tokens.shape[1]; "
        "self._c.llama_memory_seq_rm(ctypes.c_void_p(self._cache), -1, position, -1); "
        "self._step.positions.fill(position)",
        # llama.cpp refuses a gap in the positions, so here the whole cache moves back.
        "self._c.llama_memory_seq_add(ctypes.c_void_p(self._cache), 0, 1, -1, 1); "
        "self._step.positions.fill(2 * position - self._first.tokens.shape[1] + 1)",
    ],
    ids=["position", "cache not updated", "shifted cache"],
)
def test_a_planted_fault_fails(model, monkeypatch, fault, precision):
    files, name = dict(link._agent_files()), "bench/agent/backends/llamacpp_decoder.py"
    assert "self._step.positions.fill(position)" in files[name]
    files[name] = files[name].replace("self._step.positions.fill(position)", fault)
    monkeypatch.setattr(link, "_agent_files", lambda: files)
    result = run(model, precisions=precision)
    assert result.status == "failed" and result.generation is None
    assert ("could not decode" if fault.endswith("(position + 1)") else "the check against") in result.reason


def test_what_llama_cpp_cannot_run_is_unsupported(llamacpp):
    import transformers

    (one_pass,) = bench.run(write(TINY), devices="llamacpp")
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.OPTConfig(vocab_size=64, architectures=["OPTForCausalLM"], **sizes).save_pretrained("opt")
    results = [one_pass, generated("opt", "llamacpp"), generated(saved_generator("t5"), "llamacpp")]
    reasons = ["only generates tokens", "lacks the architecture OPTForCausalLM", "no model with an encoder"]
    for result, reason in zip(results, reasons, strict=True):
        assert result.status == "unsupported" and reason in result.reason


def test_a_file_from_elsewhere_generates_in_its_own_precision(model, gguf_file):
    result = run(gguf_file, reference=model, batches=2)
    assert (result.outcome, result.precision, result.engine.built_elsewhere) == ("pass", "int4", "given.GGUF")
    assert (result.quantization.method, result.quantization.source) == ("iq4_nl", "file")
    assert result.generation.tokens_per_second > 0 and result.accuracy.metrics["kl"].value > 0
    assert "does not run .gguf files" in run(gguf_file, reference=model, device="cpu").reason


def test_a_file_of_another_model_fails(model, gguf_file):
    result = run(gguf_file, reference=model, weights="seeded")
    assert result.outcome == "fail" and "Check that --reference is the model" in result.reason
    with pytest.raises(BenchError, match="its vocabulary has 288 tokens, but that of other has 320"):
        run(gguf_file, reference=saved_generator(folder="other", vocab_size=320))


def test_a_file_is_refused_with_what_cannot_go_with_it(model, gguf_file):
    for keywords, words in [
        ({}, "as in --reference hf:REPO"),
        ({"reference": write(TINY)}, "it generates, but"),
        ({"reference": model, "precisions": "int8"}, "it is iq4_nl, which is int4. Leave --int8 out"),
        ({"reference": model, "dims": {"sequence": 8}}, "it can only generate, but --dim asks for one pass"),
    ]:
        with pytest.raises(BenchError, match=words):
            bench.run(gguf_file, devices="llamacpp", **keywords)


def test_a_damaged_file_is_named(model, gguf_file):
    whole = gguf_file.read_bytes()
    for content, words in [
        (b"version 1 of a pointer", "this is not a GGUF file"),
        *((whole[:size], "cut short or damaged") for size in (6, 30, 2000, len(whole) - 100)),
        (whole[:8] + b"\xff" * 16 + whole[24:], "cut short or damaged"),
        (whole.replace(b"token_embd", b"other_embd"), "no whole language model"),
    ]:
        gguf_file.write_bytes(content)
        with pytest.raises(BenchError, match=f"given.GGUF: .*{words}"):
            run(gguf_file, reference=model)
    gguf_file.write_bytes(whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    assert "blk.1.ffn_up.weight" in run(gguf_file, reference=model).reason
    gguf_file.write_bytes(whole.replace(b"llama", b"alpac"))
    result = run(gguf_file, reference=model)
    assert result.status == "unsupported" and 'lacks the architecture "alpac"' in result.reason


def test_doctor_says_how_to_install_it(monkeypatch):
    monkeypatch.delenv("BENCH_LLAMACPP", raising=False)
    done = cli("doctor", "--device", "llamacpp")
    assert done.returncode == 1 and "bench install-llamacpp" in done.stdout


def test_the_installer_leaves_a_folder_that_is_in_use(monkeypatch):
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    monkeypatch.setenv("BENCH_LLAMACPP", "mine")
    done = cli("install-llamacpp")
    assert done.returncode == 2 and "this is in use" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("", "", None),
        ("uint32_t n_ubatch;", "", "its headers are not those of its library"),
        ("uint32_t n_ubatch;", "uint32_t n_ubatch : 4;", "is not a plain declaration"),
        ("int32_t n_gpu_layers;", "int32_t n_layers;", "has no n_gpu_layers"),
    ],
)
def test_a_library_is_refused_unless_its_headers_describe_it(llamacpp, monkeypatch, old, new, words):
    shutil.copytree(llamacpp / "include", "other/include", ignore=shutil.ignore_patterns("[!lg]*"))
    Path("other/lib").symlink_to(llamacpp / "lib")
    header = Path("other/include/llama.h")
    header.write_text(header.read_text().replace(old, new))
    monkeypatch.setenv("BENCH_LLAMACPP", "other")
    done = cli("doctor", "--device", "llamacpp")
    assert done.returncode == bool(words) and (words or "fp32, fp16, bf16, int8, int4") in done.stdout


def test_a_header_gives_the_layout_that_c_has():
    headers = Headers("""
        #define SIZE 3
        typedef struct hidden * handle_t;
        typedef bool (*callback_t)(void * data);
        enum kind { FIRST = -1, SECOND, /* THIRD, */ LAST, SHIFTED = 1 << 4 };
        typedef struct options { bool flags[SIZE]; enum kind kind; // int gone;
            handle_t handle; const callback_t call; int8_t last; } options;
        OWN_API options
            own_call(const char * name, struct options given);
    """)
    result, (name, given) = headers.signature("own_call")
    assert result is given and name is ctypes.c_char_p and ctypes.sizeof(result) == 32
    assert [getattr(result, field).offset for field, _ in result._fields_] == [0, 4, 8, 16, 24]
    assert headers.constant("LAST") == 1
    with pytest.raises(NotUnderstood):
        headers.constant("SHIFTED")


def test_it_generates_on_python_3_6(model, python36):
    add_device("old", {"backend": "llamacpp", "python": python36})
    assert run(model, device="old").outcome == "pass"
