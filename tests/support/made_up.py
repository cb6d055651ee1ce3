"""Made-up results whose right answer is known. No figure here is a measurement."""

import hashlib
import random
from datetime import UTC, datetime, timedelta

from bench.results.schema import (
    Accuracy,
    BackendFacts,
    DataScores,
    DeviceFacts,
    EngineFacts,
    EngineLayer,
    Metric,
    PublishedFacts,
    Result,
    Telemetry,
    Timing,
    WorkloadFacts,
)
from tests.support.results import changed

NETS = ["alexnet", "squeezenet1.1", "timm:vit_small_patch16_224", "resnet50", "mobilenetv3"]
NETS += ["hf:google/vit-base-patch16-224", "vgg16", "convnext-t", "swin-t", "efficientnet-b0"]


def scored(value, data="val", items=50_000, reach=0.3, metric="top1", **more):
    metrics = {metric: Metric(value, [value - reach, value + reach], **more)}
    digest = hashlib.sha256(f"{data}{items}".encode()).hexdigest()
    return DataScores(data, items, 0, [], digest, items_sha256=digest, metrics=metrics)


def made_up(name, ms, score=None, energy=None, mb=None, batch=1, day=0, published=None, **fields):
    facts = published and PublishedFacts("ImageNet", "a paper", published)
    result = Result(
        status="ok",
        created=(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day)).isoformat(),
        command=f"bench run {name}",
        workload=WorkloadFacts(
            name, inputs={"data": [batch, 3, 224, 224]}, outputs={"prob": [batch, 1000]}, published=facts
        ),
        device=DeviceFacts("gpu", "A GPU", "gpu", {"cuda_driver": "12.4"}),
        backend=BackendFacts("tensorrt", "8.6"),
        precision="fp16",
        batch=batch,
        effort="default",
        engine=EngineFacts(memory_bytes=mb and int(mb * 1e6)),
        accuracy=Accuracy("pass", "caffe", 1e-3, data=score and scored(score)),
        timing=Timing(ms, 1000 * batch / ms, interval_ms=[ms * 0.999, ms * 1.001]),
        telemetry=Telemetry(energy_mj=energy and energy * batch, other_processes=0, throttling=[]),
    )
    return changed(result, **fields)


def field_of(count, names=NETS, seed=0):
    """Returns this many configurations, with all that any kind of figure needs."""
    chance, results = random.Random(seed), []
    for index in range(count):
        place, precision = divmod(index, 3)
        net, device = divmod(place, 2)
        ms, score = 10 ** chance.uniform(-1, 1.5), 60 + 2.5 * net + chance.uniform(-0.7, 0)
        precision = ("fp32", "fp16", "int8")[precision]
        layers = [
            EngineLayer(f"k{n}", [f"stages.{n}.blocks.0.conv", "relu"], precision, ms * chance.random() / 20)
            for n in range(40)
        ]
        results.append(
            made_up(
                *(names[net % len(names)], ms, score, 30 * ms, 50),
                precision=precision,
                device__name=("h100", "orin-nano")[device],
                accuracy__data=scored(score, reach=1.5),
                layers=layers,
                timing__samples_ms=[ms * chance.lognormvariate(0, 0.01) for _ in range(200)],
            )
        )
    return results
