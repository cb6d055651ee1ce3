"""Finding sounds and transcripts, decoding the sounds, and counting wrong words."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bench.core.errors import BenchError
from bench.core.notices import Warn
from bench.data import sounds
from bench.data.items import Unreadable
from bench.data.transcripts import Utterance, find_utterances
from bench.tasks.word_errors import WordErrors
from tests.support.speech import RATE, babble

BOTH = [("a.wav", "Yes, it is."), ("b.wav", "no more")]


def found_in(path, warnings=None):
    found = find_utterances(Path(path), True, (warnings if warnings is not None else []).append)
    assert all(one.file.is_file() for one in found)
    return [(one.file.name, one.transcript) for one in found]


def written(files):
    for name, text in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(text.encode())
    return "set"


def as_lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("table", "text", "below"),
    [
        ("metadata.csv", 'file_name,transcription\na.wav,"Yes, it is."\nb.wav,no more\n', ""),
        ("Metadata.CSV", "\ufeffMy set\r\nText;File Name\r\nYes, it is.;a.wav\r\n;\r\nno more;b.wav\r\n", ""),
        ("metadata.csv", 'a.wav,"Yes, it is."\nb.wav,no more\n', ""),
        ("metadata.csv", "a|Yes, it is.|Yes it is\nb|no more|no more\n", "wavs/"),
        ("metadata.txt", "a.wav|7|Yes, it is.\nb.wav|8|no more\n", ""),
        ("metadata.txt", "a.wav Yes, it is.\nb.wav no more\n", ""),
        ("test.tsv", "client_id\tpath\tsentence\n1\ta.wav\tYes, it is.\n2\tb.wav\tno more\n", "clips/"),
        ("test/metadata.csv", 'audio,text\nx\\a.wav,"Yes, it is."\nx\\b.wav,no more', "test/x/"),
        ("metadata.jsonl", as_lines(*({"audio": {"path": name}, "text": text} for name, text in BOTH)), ""),
        ("all.jsonl", as_lines(*({"audio_filepath": a, "offset": 0.0, "text": b} for a, b in BOTH)), ""),
    ],
)
def test_tables_as_users_and_public_sets_write_them(table, text, below):
    folder = written({table: text, f"{below}a.wav": "", f"{below}b.wav": "", "README.txt": "Sounds."})
    assert found_in(folder) == found_in(f"{folder}/{table}") == BOTH


def test_librispeech_s_layout():
    files = {"CHAPTERS.TXT": "; ID | READER", "dev/19/7/19-7.trans.txt": "19-7-0 A B\n19-7-1 C\n"}
    files |= {"dev/2/5/2-5.trans.txt": "2-5-0 DON'T\n"}
    files |= dict.fromkeys(["dev/19/7/19-7-0.flac", "dev/19/7/19-7-1.flac", "dev/2/5/2-5-0.flac"], "")
    assert found_in(written(files)) == [("19-7-0.flac", "A B"), ("19-7-1.flac", "C"), ("2-5-0.flac", "DON'T")]


def test_a_repeated_row_counts_once_and_a_contradicted_one_not_at_all():
    folder, warnings = (
        written({"metadata.csv": "file,text\na,x\na,x\nb,y\nb,z", "a.wav": "", "b.wav": ""}),
        [],
    )
    first, second = find_utterances(Path(folder), True, warnings.append)
    assert (first.problem, second.problem) == (None, "lines 4 and 5 give it different transcripts")
    assert [warning.kind for warning in warnings] == [Warn.REPEATED_ROWS]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no transcripts were found"),
        ({"metadata.csv": "file_name,speaker\na.wav,me"}, "its transcripts cannot be found"),
        ({"metadata.csv": "file_name,text\na.wav,yes, it is"}, "metadata.csv:2: this row has 3 cells"),
        ({"metadata.csv": "a.wav,no\na.wav,yes, it is"}, "metadata.csv:2: it has 3 cells"),
        ({"metadata.csv": "a.wav,me,yes"}, "none of its columns is clearly the transcript"),
        ({"metadata.csv": "file,start,text\na.wav,2.5,yes"}, "selects a part of a sound"),
        ({"test.tsv": "", "train.tsv": ""}, "both test.tsv and train.tsv"),
    ],
)
def test_an_unclear_set_is_refused(files, message):
    with pytest.raises(BenchError, match=message):
        found_in(written(files | {"a.wav": ""}))


@pytest.mark.usefixtures("torch")  # the extra for speech comes with PyTorch's
class TestWithTheExtra:
    @pytest.mark.parametrize(
        ("name", "rate", "channels", "most_error"),
        [
            ("a.wav", 8000, 1, 0.01),
            ("a.flac", 44100, 2, 0.01),
            ("a.mp3", 48000, 2, 0.1),
            ("a.ogg", 22050, 1, 0.1),
        ],
    )
    def test_any_format_rate_and_channels_give_the_same_sound(
        self, name, rate, channels, most_error, monkeypatch
    ):
        import soundfile

        monkeypatch.setattr("bench.agent.steps.sounds.SOUND_BLOCK", 4000)
        gains = [1] if channels == 1 else [0.5, 1.5]
        soundfile.write(name, babble(1, rate=rate)[:, None] * gains, rate)
        found, expected = sounds.read_sound(Path(name), RATE), babble(1)
        assert found.dtype == np.float32
        assert np.linalg.norm(found - expected) < most_error * np.linalg.norm(expected)

    def test_an_unusable_sound_says_why(self):
        import soundfile

        Path("text.wav").write_text("not a sound")
        soundfile.write("empty.wav", np.zeros(0), RATE)
        soundfile.write("nan.wav", [0, np.nan], RATE, subtype="FLOAT")
        causes = {
            "text": "cannot be decoded",
            "empty": "no samples",
            "nan": "not finite",
            "gone": "no such file",
        }
        for name, cause in causes.items():
            with pytest.raises(Unreadable, match=cause):
                sounds.read_sound(Path(f"{name}.wav"), RATE)

    def errors(self, truths, engine, reference):
        utterances = [Utterance(Path(), text) for text in truths]
        known = SimpleNamespace(utterances=utterances, spellings={"colour": "color"})
        return WordErrors(known, range(len(truths)), engine, reference)

    def test_the_rate_is_of_all_the_words_after_whisper_s_normaliser(self):
        truths = ["MISTER SMITH DOES NOT SEE TWENTY ONE", "the colour red", "[noise]"]
        engine = ["Mr. Smith doesn\u2019t see 21!", "A color.", "oh"]
        metric = self.errors(truths, engine, truths).metric
        assert (metric.value, metric.reference) == (pytest.approx(100 * 3 / 9, abs=1e-3), 0)

    def test_other_languages_keep_their_accents(self):
        assert self.errors(["Schön, wäre es!"], ["schon wäre es"], None).metric.value == pytest.approx(
            33.3333
        )

    @pytest.mark.parametrize("reference", ["a cat sat on my mat", "a cat sat on my hat"])
    def test_one_changed_word_in_a_tiny_set_is_neither_a_fault_nor_a_sure_loss(self, reference):
        errors = self.errors(["a cat sat on my mat"], [reference.replace("cat", "bat")], [reference])
        assert errors.metric.change_interval[0] < 0 < errors.metric.change
        assert errors.fault() is None

    @pytest.mark.parametrize(
        ("truth", "engine", "reason"),
        [
            ("a cat sat on my mat", "", "its word error rate is 100.0%, against 0.0%"),
            ("a cat sat on my mat", "a cat sat on my hat", "its word error rate is 16.7%, against 0.0%"),
            ("words of some other sound file", "la la la la la la", "it changes 100% of the words"),
        ],
    )
    def test_ruined_transcripts_are_a_fault(self, truth, engine, reason):
        assert reason in self.errors([truth] * 20, [engine] * 20, ["a cat sat on my mat"] * 20).fault().reason
