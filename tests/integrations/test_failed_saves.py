"""A tensor that has failed leaves the files of a library's last checkpoint as they were."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from tests.distributed.ranks import results
from tests.integrations.support import tiny_llama


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def spoil(tensor):
    tensor.detach().add_(torch.ones(2, device="tpu")[torch.tensor([5], device="tpu")])


def with_momentum(model):
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    momentum = torch.ones_like(last := list(model.parameters())[-1])
    optimizer.state[last]["momentum_buffer"] = momentum
    return optimizer, momentum


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, **blocks).to("tpu")


def shards(folder):
    model = tiny_llama().to("tpu")
    return lambda: model.save_pretrained(folder, max_shard_size="10KB"), model.model.norm.weight


def adapter(folder):
    model = get_peft_model(tiny_llama(), LoraConfig()).to("tpu")
    trained = next(weight for weight in model.parameters() if weight.requires_grad)
    return lambda: model.save_pretrained(folder), trained


def diffusion_model(folder):
    model = unet()
    return lambda: model.save_pretrained(folder), model.conv_out.bias


def pipeline(folder):
    parts = DDPMPipeline(unet(), DDPMScheduler())
    return lambda: parts.save_pretrained(folder), parts.unet.conv_out.bias


def accelerates_state(folder):
    only_the_last = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model = Accelerator(project_config=only_the_last), torch.nn.Linear(2, 2).to("tpu")
    optimizer, momentum = with_momentum(model)
    accelerator.prepare(model, optimizer)
    return accelerator.save_state, momentum


def accelerates_model(folder):
    model = torch.nn.Linear(2, 2).to("tpu")
    return lambda: Accelerator().save_model(model, folder, max_shard_size=16), model.bias


def trainers_checkpoint(folder):
    optimizer, momentum = with_momentum(model := tiny_llama().to("tpu"))
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer)
    trainer = Trainer(model, TrainingArguments(folder), optimizers=(optimizer, schedule))
    return lambda: trainer._save_checkpoint(model, None), momentum


@pytest.mark.parametrize(
    "setup",
    [
        shards,
        adapter,
        diffusion_model,
        pipeline,
        accelerates_state,
        accelerates_model,
        trainers_checkpoint,
    ],
)
def test_no_file_is_touched(tmp_path, setup):
    save, tensor = setup(tmp_path)
    save()
    before = contents(tmp_path)
    spoil(tensor)
    for _ in range(2):
        with pytest.raises(IndexError):
            save()
        assert contents(tmp_path) == before and len(before) > 1


def save_with_the_last_rank_failed(folder, is_saved):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    state = {f"part {rank}": (saved := torch.ones(4, device="tpu"))}
    dcp.save(state, checkpoint_id=folder)
    before = contents(folder)
    if rank == ranks - 1:
        spoil(spoiled := saved if is_saved else torch.ones(1, device="tpu"))  # noqa: F841
    with pytest.raises(dcp.CheckpointException, match="IndexError"):
        dcp.save(state, checkpoint_id=folder)
    return len(before) == ranks + 1 and contents(folder) == before


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_distributed_checkpoint_is_not_touched(tmp_path, is_saved):
    assert save_with_the_last_rank_failed(tmp_path, is_saved)


def on_a_rank(folder):
    dist.init_process_group()
    return save_with_the_last_rank_failed(folder, True)


@pytest.mark.slow
def test_one_ranks_failure_keeps_every_rank_from_writing(tmp_path):
    assert results(on_a_rank, 2, tmp_path) == [True, True]
