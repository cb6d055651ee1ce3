"""Tables of texts, as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.data.columns import ONE_VALUE, Row
from bench.data.tables import read_table
from bench.data.texts import Padder, examples_in
from bench.tasks.text_classification import label_column
from tests.support.helpers import write
from tests.support.texts import word_tokenizer
from tests.support.tiny_onnx import saved, text_net

ROWS = [(("good, really",), "1"), (('a "bad" one',), "0"), (("café",), "1")]
CLEAN = 'text,label\n"good, really",1\n"a ""bad"" one",0\ncafé,1\n'
LINES = "".join(
    json.dumps({"Sentence": text, "label": int(label), "id": 3}) + "\n" for (text,), label in ROWS
)


def read(text, name="a.csv"):
    table = read_table(write(text, name), {"ham": 0, "spam": 1})
    labels = [row.text(label_column(table)) for row in table.rows]
    return [(example.texts, example.label) for example in examples_in(table, labels)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (CLEAN, "a.csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "A.CSV"),
        (CLEAN.replace("\n", "\n\n,\n"), "a.csv"),
        ("Reviews of March\n" + CLEAN, "a.csv"),
        ("sep=,\nReviews,\n" + CLEAN.replace("text,label", " Text , LABEL"), "a.csv"),
        (CLEAN.partition("\n")[2], "a.csv"),
        (CLEAN.replace("\n", ",\n"), "a.csv"),
        ('label;review\n1;good, really\n0;"a ""bad"" one"\n1;café', "a.csv"),
        (',text,label\n0,"good, really",1\n1,"a ""bad"" one",0\n2,café,1', "a.csv"),
        ('sentence\tlabel\ngood, really\t1\na "bad" one\t0\ncafé\t1\n', "a.tsv"),
        ('1\tgood, really\n0\ta "bad" one\n1\tcafé\n', "a.txt"),
        ("\ufeff" + LINES.replace("\n", "\r\n\r\n"), "a.jsonl"),
        (f"[{LINES.strip().replace(chr(10), ',')}]", "a.json"),
    ],
)
def test_each_form_gives_the_same_rows(text, name):
    assert read(text, name) == ROWS


def test_pairs_line_breaks_and_stray_quotes():
    assert read('premise,hypothesis,label\n"a\nb",c,2') == [(("a\nb", "c"), "2")]
    assert read('text\tlabel\n"so good\t1\nbad\t0', "a.tsv") == [(('"so good',), "1"), (("bad",), "0")]
    stray = [(('"so good',), "1"), (("dull",), "0"), (('12"',), "0")]
    for start in ("", "text\tlabel\n", "Reviews\ntext\tlabel\n"):
        assert read(start + '"so good\t1\ndull\t0\n12"\t0', "a.tsv") == stray
    assert read('text\tlabel\n"two\nlines"\t1\nbad\t0', "a.tsv") == [(("two\nlines",), "1"), (("bad",), "0")]
    assert read('premise\thypothesis\tlabel\n"a\tb"\t1', "a.tsv") == [(('"a', 'b"'), "1")]


TEXT = st.sampled_from(
    ["review", "text", "label", "Sentence", "id", "good", "so, so", "a;text;b", 'a "b"', "x|y"]
)


@given(
    st.lists(st.tuples(TEXT, st.sampled_from(["0", "1"])), min_size=1), st.sampled_from(",;\t"), st.booleans()
)
def test_no_text_is_taken_for_a_heading(rows, sign, has_heading):
    csv.writer(file := io.StringIO(), delimiter=sign).writerows([("text", "label")] * has_heading + rows)
    assert read(file.getvalue()) == [((text,), label) for text, label in rows]


def test_a_class_s_name_is_a_heading_only_above_numbers():
    assert read("text,spam\ngood,0\nbad,1") == [(("good",), "0"), (("bad",), "1")]
    assert read("text,spam\ngood,ham") == [(("text",), "spam"), (("good",), "ham")]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("text,label\ngood,1\nso, so,0", "a.csv", "a.csv:3: this row has 3 cells"),
        ('text,label\ngood,1\n"open,0\nbad,0', "a.csv", "a.csv:3: its quotes"),
        ("a,b,c\nd,e,f", "a.csv", "cannot be found"),
        ("text,label\n", "a.csv", "no texts"),
        (CLEAN.encode("cp1252"), "a.csv", "a.csv:4: this line is not UTF-8"),
        (CLEAN.encode("utf-16"), "a.csv", "UTF-16"),
        (LINES + "{", "a.jsonl", "a.jsonl:4: not valid JSON"),
        ('{"text": "a"}', "a.jsonl", "labels cannot be found"),
        ("[3]", "a.json", "a.json:1: write each entry"),
        (CLEAN + "Total,3", "a.csv", "a.csv:5: this last row"),
        ("id,text,label\n1,good,1\nGrand total:,1,1", "a.csv", "a.csv:3: this last row"),
        ("id,text\n0,good\n1,bad", "a.csv", "labels cannot be found"),
        ("Review ID,text\n0,good\n1,bad", "a.csv", "labels cannot be found"),
        ("entry,text\n0,good\n1,bad\n2,so", "a.csv", "labels cannot be found"),
        ("0,good\n1,bad\n2,so", "a.csv", "count the rows"),
        ("good\nreview\nbad", "a.csv", "a.csv:2: this line could be the heading"),
        ("good,yes\nreview,no\nbad,no", "a.csv", "a.csv:2: this line could be the heading"),
        ('text,label\n"so good,1\ndull,0\n12",0', "a.csv", "a.csv:2: a quote in this row joins"),
        ("text,label,Label\ngood,1,0", "a.csv", "two of its columns"),
        ("PAR1", "a.parquet", "as Dataset.to_json does"),
        ("[" * 100_000, "a.json", "not valid JSON"),
    ],
)
def test_a_bad_table_names_its_place(text, name, cause):
    with pytest.raises(bench.BenchError, match=cause):
        read(text, name)


def test_an_onnx_file_is_scored_with_a_tokenizer(torch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "good": 1, "bad": 2, "?": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    options = {
        "data": write(CLEAN.replace(",0", ",0.0e+00") + ",1\n", "a.csv"),
        "dims": "sequence=8",
        "devices": "cpu",
    }
    with pytest.raises(bench.BenchError, match="--preprocess its tokenizer"):
        bench.run(text_net(), **options)
    (result,) = bench.run("net.onnx", preprocess="tokenizer.json", **options)
    assert result.metrics["accuracy"].value == 66.667 and result.accuracy.data.unreadable_items == [
        "line 5 (it has no text)"
    ]
    write(CLEAN + "bad,2\n", "a.csv")
    with pytest.raises(bench.BenchError, match=r"a.csv:5: .2. is not one of the net's classes"):
        bench.run("net.onnx", preprocess="tokenizer.json", **options)


@pytest.mark.parametrize(
    ("cell", "texts"),
    [("[deleted by me]", ["[deleted by me]"]), ("['a b'\n \"it's\"]", ["a b", "it's"]), ("[]", [])],
)
def test_a_cell_holds_one_text_or_a_printed_list(cell, texts):
    assert Row(1, {"negative": cell}).listed("negative", ONE_VALUE) == texts


def test_a_net_that_only_its_device_can_run_is_padded_as_its_tokenizer_says(torch):
    word_tokenizer(pad_token="[PAD]", padding_side="left").save_pretrained("words")
    # ONNX Runtime has no kernel for Tan in bf16.
    saved(
        """g (int64[1, 8] input_ids, int64[1, 8] attention_mask) => (float[1, 8] logits) {
            kept = Mul(input_ids, attention_mask)
            narrow = Cast<to=16>(kept)
            bent = Tan(narrow)
            logits = Cast<to=1>(bent)
        }""",
        opset=22,
    )
    assert Padder(bench.load_workload("net.onnx", preprocess="words")).fitted_tokenizer.pads_on_the_left
