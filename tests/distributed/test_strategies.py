import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.distributed import strategies as s
from tests.distributed.ranks import on_threads, results, seconds

EAGER = [
    (s.ddp, "eager"),
    (s.fsdp, "eager"),
    (s.fsdp_bfloat16, "eager"),
    (s.tensor_parallel, "eager"),
    (s.sequence_parallel, "eager"),
    (s.two_dimensional, "eager"),
    (s.pipeline, "eager"),
    (s.interleaved_pipeline, "eager"),
    (s.expert_parallel, "eager"),
]
COMPILED = [(s.ddp, "compiled"), (s.fsdp, "compiled"), (s.tensor_parallel, "compiled")]
FUSED = [(s.ddp, "spmd_safe"), (s.tensor_parallel, "spmd_safe")]
slow = pytest.mark.slow


def run_all(cases):
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(timeout=seconds(200))
    outcomes = [s.run(*case) for case in cases]
    assert not torch.tpu.metrics()["fallbacks"]
    dist.destroy_process_group()
    return outcomes


def assert_matches(outcome, reference, what):
    (losses, weights, *_), (want_losses, want_weights) = outcome, reference
    assert weights
    torch.testing.assert_close(
        (losses, weights),
        (want_losses, {name: want_weights[name] for name in weights}),
        rtol=0,
        atol=1e-3,
        msg=lambda message: f"{what}: {message}",
    )


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        pytest.param(2, EAGER + COMPILED[:1], id="2-eager"),
        pytest.param(2, COMPILED + FUSED, id="2-compiled", marks=slow),
        pytest.param(4, EAGER + FUSED, id="4-eager", marks=slow),
        pytest.param(4, COMPILED, id="4-compiled", marks=slow),
    ],
)
def test_strategies_match_one_cpu_process_and_stop_compiling(size, cases, tmp_path):
    by_rank = results(run_all, size, cases, TORCH_TPU_CACHE_DIR=tmp_path)
    assert_all_match(cases, by_rank)


def assert_all_match(cases, by_rank):
    size = len(by_rank)
    for (strategy, variant), *outcomes in zip(cases, *by_rank, strict=True):
        rounding = {"dtype": torch.bfloat16, "parts": size} if strategy is s.fsdp_bfloat16 else {}
        reference = s.reference(**s.model_for(strategy, size), **rounding)
        what = f"{strategy.__name__}, {variant}"
        for outcome in outcomes:
            assert_matches(outcome, reference, what)
        assert [late_compiles for *_, late_compiles in outcomes] == [0] * size, what


def train_from_checkpoint(folder, last_step, before_step=None):
    """FSDP2, with a checkpoint after each step. Returns the losses of this run, and the weights."""
    dist.init_process_group(timeout=seconds(200))
    model = s.make_model().to("tpu")
    step_once, optimizer = s.fsdp(model, lambda function: function), s.make_optimizer(model)
    saved = sorted(int(path.parent.name) for path in folder.glob("*/.metadata"))
    if saved:
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / str(saved[-1]))
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    losses = []
    for step in range(saved[-1] if saved else 0, last_step):
        if before_step:
            before_step(step)
        optimizer.zero_grad()
        losses.append(step_once(*s.batch(step)).item())
        optimizer.step()
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / str(step + 1))
    return losses, s.weights_of(model)


@pytest.mark.parametrize(
    "sizes", [(2, 1), pytest.param((4, 2), marks=slow), pytest.param((2, 4), marks=slow)]
)
def test_a_checkpoint_reloads_at_another_world_size(sizes, tmp_path):
    cache = {"TORCH_TPU_CACHE_DIR": tmp_path / "cache"}
    early, _ = results(train_from_checkpoint, sizes[0], tmp_path, 2, **cache)[0]
    for late, weights in results(train_from_checkpoint, sizes[1], tmp_path, 4, **cache):
        assert_matches((early + late, weights), s.reference(steps=4), sizes)


def on_a_thread(rank, store, size, cases):
    dist.init_process_group(store=store, rank=rank, world_size=size, timeout=seconds(200))
    outcomes = [s.run(*case) for case in cases]
    assert not torch.tpu.metrics()["fallbacks"]
    dist.destroy_process_group()
    return outcomes


ON_CHIPS = [
    *((strategy, "eager") for strategy in (s.two_dimensional, s.interleaved_pipeline)),
    *((strategy, "eager") for strategy in (s.ddp, s.fsdp, s.hsdp, s.pipeline, s.expert_parallel)),
]
FUSED_ON_CHIPS = [
    (strategy, variant)
    for strategy in (s.simple_fsdp_in_two_dimensions, s.tensor_parallel, s.expert_parallel)
    for variant in ("compiled", "spmd_safe")
]


@pytest.mark.parametrize(
    ("size", "cases"),
    [
        pytest.param(4, ON_CHIPS[:2], id="4-quick"),
        *(
            pytest.param(size, cases, id=f"{size}-{name}", marks=slow)
            for size in (4, 8)
            for name, cases in [("eager", ON_CHIPS), ("fused", FUSED_ON_CHIPS)]
        ),
    ],
)
def test_strategies_train_over_xla_collectives(size, cases):
    assert_all_match(cases, on_threads(on_a_thread, size, size, cases))
