"""Tables of texts, as people save them."""

import json

import pytest

import bench
from bench.data.tables import read_entries
from tests.support.helpers import write
from tests.support.tiny_onnx import text_net

ROWS = [(("good, really",), "1"), (('a "bad" one',), "0"), (("café",), "1")]
CLEAN = 'text,label\n"good, really",1\n"a ""bad"" one",0\ncafé,1\n'
LINES = "".join(
    json.dumps({"Sentence": text, "label": int(label), "id": 3}) + "\n" for (text,), label in ROWS
)


def read(text, name="a.csv"):
    return [(entry.texts, entry.label) for entry in read_entries(write(text, name), str.isdigit)]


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


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("text,label\ngood,1\nso, so,0", "a.csv", "a.csv:3: this row has 3 cells"),
        ('text,label\ngood,1\n"open,0\nbad,0', "a.csv", "a.csv:3: its quotes"),
        ("a,b,c\nx,y,z", "a.csv", "cannot be found"),
        ("text,label\n", "a.csv", "no texts"),
        (CLEAN.encode("cp1252"), "a.csv", "a.csv:4: this line is not UTF-8"),
        (CLEAN.encode("utf-16"), "a.csv", "UTF-16"),
        (LINES + "{", "a.jsonl", "a.jsonl:4: not valid JSON"),
        ('{"text": "a"}', "a.jsonl", "a.jsonl:1: write each entry"),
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
