"""Small PyTorch models, saved as users have them."""

from pathlib import Path

import bench
from tests.support.helpers import write

WORDS = ["good", "bad", "film", "not", "very", "a", "the", "plot", "fine", "dull", ",", "."]
MODEL = """
import torch
from torch import nn

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
    def forward(self, x):
        exporting = torch.onnx.is_in_onnx_export()
        return GATE

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.gate, self.output = Gate(), nn.Linear(8, 5)
    def forward(self, pixels):
        return self.output(self.gate(self.stem(pixels).mean((2, 3))))

def build():
    return Net(), (torch.zeros(2, 3, 12, 12),)

def bare():
    return Net()
"""


def model_file(gate="x * self.fc(x).sigmoid()", name="model.py"):
    return f"{write(MODEL.replace('GATE', gate), name)}:build"


def built(gate="x * self.fc(x).sigmoid()"):
    scope = {}
    exec(MODEL.replace("GATE", gate), scope)
    scope["torch"].manual_seed(0)
    return scope["Net"]().eval()


def run_one(workload, **options):
    (result,) = bench.run(workload, **{"devices": "cpu"} | options)
    return result


def saved_bert(folder="bert", kind="BertForSequenceClassification", **settings):
    import torch
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    labels = {"id2label": {0: "Sour", 1: "Plain", 2: "Sweet"}, "initializer_range": 0.6}
    torch.manual_seed(1)
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes | labels | settings)
    getattr(transformers, kind)(config).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder)
    return Path(folder)
