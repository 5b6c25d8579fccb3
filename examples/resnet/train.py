"""Trains transformers' ResNet to classify images, and tests it on others."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForImageClassification, ResNetConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common.errors import attempt, fail
from examples.common.flags import Flags, positive
from examples.common.images import Folder, Shapes, read_image
from examples.common.loop import inference, report, train

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "layer_type": "basic",
        "depths": [1, 1],
        "hidden_sizes": [16, 32],
        "embedding_size": 16,
    },
    "18": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    "50": {"depths": [3, 4, 6, 3]},
    "152": {"depths": [3, 8, 36, 3]},
}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TEST_BATCHES = 8


def load(options: Namespace, classes: list[str] | None) -> Any:
    """A pretrained model keeps its own head if it is given no classes."""
    labels: dict[str, Any] = {"id2label": dict(enumerate(classes))} if classes else {}
    if options.model is None:
        config = ResNetConfig(**SIZES[options.size], **labels)
        return AutoModelForImageClassification.from_config(config)
    with attempt(f"load the model {options.model}"):
        return AutoModelForImageClassification.from_pretrained(
            options.model, dtype="float32", ignore_mismatched_sizes=True, **labels
        )


def main() -> None:
    about = "a folder with a subfolder of images for each class; default: drawn shapes"
    flags = Flags("resnet", __doc__, data=about, sizes=SIZES, steps=300, batch=32, lr=5e-3)
    flags.add_argument("--side", type=positive, help="in pixels; default: 32 if tiny, else 224")
    flags.add_argument("--classify", type=Path, action="append", default=[], metavar="IMAGE")
    options = flags.start()
    side = options.side or (32 if options.size == "tiny" and not options.model else 224)
    data = Folder(options.data, side, hold_out=True) if options.data else Shapes(side)
    if len(data.classes) < 2 or "" in data.classes:
        fail(f"{options.data} must have each image in its class's subfolder, and two or more such.")
    pictures = [(path, read_image(path, side)) for path in options.classify]
    as_published = options.model and options.steps == 0 and not options.checkpoint
    model = load(options, None if as_published else data.classes)
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=options.device)[..., None, None]

    def logits(images: Tensor) -> Tensor:
        scores: Tensor = model((images - mean) / std).logits
        return scores

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits(images), labels)

    def classify(images: Tensor) -> list[str]:
        best = logits(images.to(options.device)).argmax(1)
        return [model.config.id2label[i] for i in best.tolist()]

    train(model, loss, data.batch, options, classes=data.classes)

    with inference(model, options):
        if set(data.classes) <= set(model.config.id2label.values()):
            right = [
                guess == data.classes[label]
                for images, labels in (data.held_out(options.batch) for _ in range(TEST_BATCHES))
                for guess, label in zip(classify(images), labels.tolist(), strict=True)
            ]
            print(f"accuracy {sum(right) / len(right):.1%} on {len(right)} held-out draws")
        for path, image in pictures:
            print(f"{path}: {classify(image[None])[0]}")
    report(options)


if __name__ == "__main__":
    main()
