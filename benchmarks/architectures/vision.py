"""Image models from timm, transformers and diffusers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .network import Network, classifier, from_config, of_transformers

# transformers works otherwise where it finds torchvision, so the Makefile installs that and
# timm off Python's path.
TIMM_FOLDER = Path(sys.prefix) / "timm"


def _of_timm(name: str, batch: int) -> Network:
    sys.path.append(str(TIMM_FOLDER))
    try:
        import timm
    finally:
        sys.path.remove(str(TIMM_FOLDER))
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return classifier(timm.create_model(name), (images,), labels)


def vit(batch: int = 2) -> Network:
    """A vision transformer: ViT-S/16."""
    return _of_timm("vit_small_patch16_224", batch)


def swin(batch: int = 2) -> Network:
    """A vision transformer with shifted windows: Swin-T."""
    return _of_timm("swin_tiny_patch4_window7_224", batch)


def resnet50(batch: int = 2) -> Network:
    """A convolutional network: ResNet-50."""
    return _of_timm("resnet50", batch)


def mobilenet(batch: int = 16) -> Network:
    """Depthwise convolutions of 3 x 3 and 5 x 5: MobileNetV3-Large."""
    return _of_timm("mobilenetv3_large_100", batch)


def convnext(batch: int = 2) -> Network:
    """Depthwise convolutions of 7 x 7: ConvNeXt-T."""
    return _of_timm("convnext_tiny", batch)


def detr(batch: int = 2) -> Network:
    """Detection: DETR on ResNet-50 at 256 x 256, with its matching of 6 boxes an image."""
    from transformers import AutoConfig

    backbone = AutoConfig.for_model("resnet", out_features=["stage4"])
    model = from_config("ObjectDetection", "detr", backbone_config=backbone, num_labels=91)
    # With the initial weights all queries answer alike, and rounding would decide the matching.
    torch.nn.init.normal_(model.model.query_position_embeddings.weight)

    def loss(images: Tensor, classes: Tensor, boxes: Tensor) -> Any:
        labels = [{"class_labels": c, "boxes": b} for c, b in zip(classes, boxes, strict=True)]
        return model(images, labels=labels).loss

    targets = torch.randint(91, (batch, 6)), 0.2 + 0.4 * torch.rand(batch, 6, 4)
    images = torch.randn(batch, 3, 256, 256)
    return Network(model, lambda images: model(images).logits, loss, (images,), targets)


def segformer(batch: int = 2) -> Network:
    """Segmentation: SegFormer-B0 at 256 x 256, into 150 classes."""
    model = from_config("SemanticSegmentation", "segformer", num_labels=150)
    images, labels = torch.randn(batch, 3, 256, 256), torch.randint(150, (batch, 256, 256))
    return of_transformers(model, labels, pixel_values=images)


def _denoiser(model: Any, predict: Callable[..., Tensor], *inputs: Tensor) -> Network:
    def loss(*batch: Tensor) -> Tensor:
        return F.mse_loss(predict(*batch[:-1]), batch[-1])

    return Network(model, predict, loss, inputs, (torch.randn_like(inputs[0]),))


def ddpm(batch: int = 1) -> Network:
    """A diffusion U-Net: DDPM's for CIFAR-10."""
    from diffusers import UNet2DModel

    model: Any = UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
    )
    images, times = torch.randn(batch, 3, 32, 32), torch.randint(1000, (batch,))
    return _denoiser(model, lambda *inputs: model(*inputs).sample, images, times)


def dit(batch: int = 1) -> Network:
    """A diffusion transformer: DiT-S/2."""
    from diffusers import DiTTransformer2DModel

    model: Any = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12)
    latents, (times, classes) = torch.randn(batch, 4, 32, 32), torch.randint(1000, (2, batch))
    return _denoiser(model, lambda *inputs: model(*inputs).sample, latents, times, classes)
