"""PyTorch's strategies on one small model. Each returns what one CPU process would compute."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from examples.common import simple_fsdp
from torch_tpu import _C

BATCH, LENGTH, WIDTH, EXPERTS = 8, 4, 8, 8
WARM_STEPS, STEPS = 3, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Experts(nn.Module):
    """Each token goes to one expert. An expert has room for all of a rank's, so none is dropped."""

    def __init__(self):
        super().__init__()
        self.router, self.group = nn.Linear(WIDTH, EXPERTS), None
        self.matrices = nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH))

    def exchange(self, x):
        if self.group is None:
            return x
        return functional.all_to_all_single_autograd(x.contiguous(), None, None, self.group)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(1).max(1)
        routes = (chosen == torch.arange(EXPERTS, device=x.device)[:, None])[..., None]
        arrived = self.exchange(routes * tokens).unflatten(0, (-1, len(self.matrices)))
        answers = self.exchange((arrived @ self.matrices).tanh().flatten(0, 1))
        return x + (gates[:, None] * (routes * answers).sum(0)).view_as(x)


def make_model(blocks=2, kind=Block):
    """Its weights come from a generator of its own, since ranks may be threads."""
    model, generator = nn.Sequential(*(kind() for _ in range(blocks))), torch.Generator()
    for weight in model.parameters():
        nn.init.uniform_(weight, -0.5, 0.5, generator=generator)
    return model


def make_optimizer(model):
    # As on CUDA, one group cannot mix DTensors of several meshes with each other or with tensors.
    groups = {}
    for weight in model.parameters():
        groups.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    # With torch 2.11, foreach gets the momentum of a partial gradient wrong, on the CPU too.
    options = {
        "lr": 0.2,
        "momentum": 0.9,
        "foreach": None if torch.__version__ >= "2.13" else False,
    }
    return torch.optim.SGD([{"params": g} for g in groups.values()], **options)


def batch(step):
    x = torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(step))
    return x, x.flip(-1).sin()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def weights_of(model):
    weights = {}
    for name, value in model.named_parameters():
        owner, _, own_name = name.rpartition(".")
        module = model.get_submodule(owner)
        # SimpleFSDP gathers a weight as it is read.
        weights[name] = whole(getattr(module, own_name) if hasattr(module, "layouts") else value)
        if own_name == "matrices" and module.group:
            weights[name] = whole(DTensor.from_local(value.detach(), line(), [Shard(0)]))
    return weights


def reference(blocks=2, steps=STEPS, dtype=torch.float32, parts=1, kind=Block):
    """As in FSDP's mixed precision, a copy in `dtype` computes each part's float32 gradient."""
    model = make_model(blocks, kind)
    optimizer, losses = make_optimizer(model), []
    for step in range(steps):
        loss = 0
        for x, y in zip(*(whole.chunk(parts) for whole in batch(step)), strict=True):
            copies = {name: value.to(dtype) for name, value in model.named_parameters()}
            loss += (
                F.mse_loss(torch.func.functional_call(model, copies, x.to(dtype)).float(), y)
                / parts
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, weights_of(model)


def programs():
    torch.tpu.synchronize()
    totals = torch.tpu.metrics()
    return totals["compiles"] + totals["disk_hits"]


def own_work(step):
    """Rank 0 evaluates, branches on a value and prints, and the others know nothing of it."""
    if dist.get_rank() == 0:
        probe = batch(step)[0].to("tpu").tanh().mean()
        print("high" if probe > 0 else "low", probe)


def train(model, step_once, steps=range(STEPS), region=contextlib.nullcontext):
    """Returns the losses, and the programs that were needed once warm."""
    optimizer, losses = make_optimizer(model), []
    for step in steps:
        if step == WARM_STEPS:
            # Ranks that are threads share their count.
            dist.barrier()
            warm = programs()
        with region():
            optimizer.zero_grad()
            loss = step_once(*batch(step))
            optimizer.step()
        own_work(step)
        losses.append(loss.item())
    late = programs() - warm
    dist.barrier()
    return losses, late


def data_parallel_step(model, group=None):
    """The ranks of `group` share out the batch, and the loss is their mean."""

    def step(x, y):
        x, y = (t.chunk(dist.get_world_size(group))[dist.get_rank(group)].to("tpu") for t in (x, y))
        loss = F.mse_loss(model(x).float(), y)
        loss.backward()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG, group)
        return loss

    return step


def replicated_step(model):
    def step(x, y):
        loss = F.mse_loss(model(x.to("tpu")), y.to("tpu"))
        loss.backward()
        return loss

    return step


def line():
    return init_device_mesh("tpu", (dist.get_world_size(),))


def shard(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def split_features(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def ddp(model, wrap):
    return data_parallel_step(wrap(nn.parallel.DistributedDataParallel(model)))


def fsdp(model, wrap):
    for block in model:
        # Its parameters keep their names.
        block.forward = wrap(block.forward)
    return data_parallel_step(shard(model, mesh=line()))


def fsdp_bfloat16(model, _wrap):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return data_parallel_step(shard(model, mp_policy=policy))


def tensor_parallel(model, wrap):
    return replicated_step(wrap(split_features(model, line())))


def sequence_parallel(model, wrap):
    mesh, along = line(), Shard(1)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=along),
        "down": RowwiseParallel(output_layouts=along),
    }
    for block in model:
        parallelize_module(block, mesh, plan)
    scatter = PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=along, use_local_output=True
    )
    parallelize_module(model, mesh, scatter)
    parallelize_module(
        model, mesh, PrepareModuleOutput(output_layouts=along, desired_output_layouts=Replicate())
    )
    return replicated_step(wrap(model))


def plane():
    ranks = torch.tpu.distributed.topology_aware_mesh((dist.get_world_size() // 2, 2))
    return DeviceMesh("tpu", ranks, mesh_dim_names=("data", "tensor"))


def two_dimensional(model, _wrap):
    mesh = plane()
    shard(split_features(model, mesh["tensor"]), mesh=mesh["data"])
    return data_parallel_step(model, mesh["data"].get_group())


def hsdp(model, _wrap):
    return data_parallel_step(shard(model, mesh=plane()))


def simple_fsdp_in_two_dimensions(model, wrap):
    mesh = plane()
    simple_fsdp.shard(split_features(model, mesh["tensor"]), mesh["data"])
    layers = nn.Sequential(*map(wrap, model))
    return data_parallel_step(layers, mesh["data"].get_group())


def expert_parallel(model, wrap):
    rank, size = dist.get_rank(), dist.get_world_size()
    for layer in model:
        layer.matrices = nn.Parameter(layer.matrices.detach().chunk(size)[rank].clone())
        layer.group = dist.group.WORLD
    local_step = data_parallel_step(wrap(model))

    def step(x, y):
        loss = local_step(x, y)
        for layer in model:
            layer.matrices.grad /= size
            for weight in layer.router.parameters():
                dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        return loss

    return step


def _pipelined(model, make_schedule):
    """Block i is stage i, and the ranks take the stages in turn."""
    rank, size, count = dist.get_rank(), dist.get_world_size(), len(model)
    stages = []
    for index in range(count):
        if index % size == rank:
            stages.append(PipelineStage(model[index], index, count, torch.device("tpu", rank)))
        else:
            model[index] = nn.Identity()
    schedule = make_schedule(stages, max(size, 4), F.mse_loss)

    def step(x, y):
        losses = []
        if rank == size - 1:
            schedule.step(target=y.to("tpu"), losses=losses)
        else:
            schedule.step(*([x.to("tpu")] if rank == 0 else []))
        loss = torch.stack(losses).mean().detach() if losses else torch.zeros((), device="tpu")
        dist.broadcast(loss, size - 1)
        return loss

    return step


def pipeline(model, _wrap):
    return _pipelined(model, lambda stages, *rest: Schedule1F1B(stages[0], *rest))


def interleaved_pipeline(model, _wrap):
    return _pipelined(model, ScheduleInterleaved1F1B)


def model_for(strategy, size):
    """The arguments of `make_model` and `reference`."""
    blocks = {pipeline: size, interleaved_pipeline: 2 * size}.get(strategy, 2)
    return {"blocks": blocks, "kind": Experts if strategy is expert_parallel else Block}


def run(strategy, variant="eager"):
    """Returns the losses, the weights that this rank can see, and the compiles once warm."""
    # Each is a job of its own. Another's shards would pass for sizes that vary.
    _C.forget_sizes()
    dist.barrier()
    model = make_model(**model_for(strategy, dist.get_world_size())).to("tpu")
    wrap = torch.compile if variant == "compiled" else lambda function: function
    region = torch.tpu.distributed.spmd_safe if variant == "spmd_safe" else contextlib.nullcontext
    losses, late_compiles = train(model, strategy(model, wrap), region=region)
    return losses, weights_of(model), late_compiles
