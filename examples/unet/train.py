"""Trains diffusers' UNet to take the noise out of images, and draws new ones."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDIMPipeline, DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.utils import make_image_grid
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common.errors import attempt, fail
from examples.common.flags import Flags, positive
from examples.common.images import Folder, Shapes
from examples.common.loop import inference, report, train


def unet(side: int, widths: list[int], attention_at: int | None, **more: int) -> dict[str, Any]:
    kinds = ["Attn" if level == attention_at else "" for level in range(len(widths))]
    return more | {
        "sample_size": side,
        "block_out_channels": widths,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
    }


SIZES = {
    "tiny": unet(16, [16, 32], attention_at=None, layers_per_block=1, norm_num_groups=4),
    "cifar": unet(32, [128, 256, 256, 256], attention_at=1),
    "celeba": unet(256, [128, 128, 256, 256, 512, 512], attention_at=4),
}


def load(options: Namespace) -> tuple[Any, Any]:
    """The model and its noise schedule."""
    if options.model is None:
        return UNet2DModel(**SIZES[options.size]), DDPMScheduler()
    with attempt(f"load the model {options.model}"):
        pipeline = DDPMPipeline.from_pretrained(options.model)
    model, scheduler = pipeline.unet, DDPMScheduler.from_config(pipeline.scheduler.config)
    if not isinstance(model, UNet2DModel) or scheduler.config.prediction_type != "epsilon":
        fail(f"{options.model} is not an unconditional UNet that predicts the noise.")
    return model, scheduler


def main() -> None:
    about = "a folder of images; default: drawn shapes"
    flags = Flags("unet", __doc__, data=about, sizes=SIZES, steps=600, batch=16, lr=3e-3)
    flags.add_argument("--sample", type=positive, default=8, help="images to draw")
    flags.add_argument("--sample-steps", type=positive, default=50, help="of denoising")
    flags.add_argument("--output", type=Path, default="samples.png", help="default: samples.png")
    options = flags.start()
    if not os.access(options.output.parent, os.W_OK):
        fail(f"cannot write {options.output}: its folder is missing or read-only.")
    model, scheduler = load(options)
    if options.sample_steps > len(scheduler):
        flags.error(f"--sample-steps must be at most {len(scheduler)}")
    side = model.config.sample_size
    data = Folder(options.data, side) if options.data else Shapes(side)

    def batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
        images = 2 * data.batch(size)[0] - 1
        return images, torch.randn_like(images), torch.randint(len(scheduler), (size,))

    def loss(images: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        return F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)

    train(model, loss, batch, options)

    with inference(model, options):
        pipeline: Any = DDIMPipeline(model, scheduler)
        images = pipeline(
            options.sample,
            generator=torch.Generator().manual_seed(options.seed),
            num_inference_steps=options.sample_steps,
            eta=1.0,
            use_clipped_model_output=True,
        ).images
    with attempt(f"write {options.output}"):
        make_image_grid(images, rows=1, cols=len(images)).save(options.output)
    print(f"drew {len(images)} images in {options.output}")
    report(options)


if __name__ == "__main__":
    main()
