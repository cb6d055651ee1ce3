"""How many pictures a second `bench run --data` scores, beside a PyTorch loop with a DataLoader.

    python -m benchmarks.pace FOLDER DEVICE [COPIES]

FOLDER has pictures, and the set has COPIES links to each. Both sides run at batch 64, with ResNet-18's
preprocessing. They run ResNet-18 itself, and a net that does almost nothing, which shows the cost of feeding.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import timm
import torch
from torchvision.datasets import ImageFolder

import bench
from bench.agent.hardware import usable_cores

_BATCH = 64
_MODEL = "resnet18"
_HAS_GPU = torch.cuda.is_available()


def data_loader_rate(net: torch.nn.Module, folder: Path) -> float:
    place, kind = ("cuda", torch.float16) if _HAS_GPU else ("cpu", torch.float32)
    net = net.to(place, kind)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model(_MODEL)))
    pictures = ImageFolder(folder, transform)
    loader = torch.utils.data.DataLoader(pictures, _BATCH, num_workers=usable_cores())
    with torch.no_grad():
        net(torch.zeros(_BATCH, 3, 224, 224, device=place, dtype=kind))
        start = time.perf_counter()
        for batch, _ in loader:
            net(batch.to(place, kind)).cpu()
    return len(pictures) / (time.perf_counter() - start)


def compare(net: torch.nn.Module, folder: Path, device: str) -> None:
    options: dict[str, Any] = {
        "devices": device,
        "batches": _BATCH,
        "precisions": "fp16" if _HAS_GPU else "fp32",
        "effort": "quick",
        "preprocess": f"timm:{_MODEL}",
        "out": folder.with_name("results"),
    }
    (result,) = bench.run((net, torch.zeros(1, 3, 224, 224)), task="embedding", data=folder, **options)
    pace, data = result.accuracy.pace, result.accuracy.data
    assert pace and data, result.reason
    print(f"  {result.device.hardware}, decoding on {usable_cores()} cores, {data.items:,} pictures")
    print(f"  The engine alone: {result.timing.throughput:,.0f} a second")
    print(f"  bench: {data.items / pace.seconds:,.0f} a second, waiting {pace.waiting_share:.0%}", flush=True)
    print(f"  DataLoader: {data_loader_rate(net, folder):,.0f} a second", flush=True)


def main() -> None:
    pictures, device, copies = Path(sys.argv[1]).absolute(), sys.argv[2], int((*sys.argv[3:], "4")[0])
    nets = {
        "Pooling alone": torch.nn.Sequential(torch.nn.MaxPool2d(1, 28), torch.nn.Flatten()),
        "ResNet-18": timm.create_model(_MODEL, num_classes=0),
    }
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "set")).mkdir()
        for copy in range(copies):
            (folder / str(copy)).symlink_to(pictures)
        for name, net in nets.items():
            print(name)
            compare(net.eval(), folder, device)


if __name__ == "__main__":
    main()
