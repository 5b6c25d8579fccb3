"""`torch.tpu.ops`, `torch.tpu.optimizers` and the device's properties."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.tpu import ops, optimizers
from torch.utils._pytree import tree_map

from tests.distributed.ranks import results
from tests.support import dumped_programs, moved, on_both, to_cpu

slow = pytest.mark.slow
CLASSES = 4500


def loss_and_gradients(device, function=ops.linear_cross_entropy, dtype=torch.float32, **options):
    leaves = [torch.randn(2, 5, 8), torch.randn(CLASSES, 8), torch.randn(CLASSES)]
    leaves = [x.bfloat16().to(device, dtype).requires_grad_() for x in leaves]
    # The last block repeats the classes from 2,452 to 4,095.
    target = torch.tensor([[0, 2047, 2048, -100, 3000], [4095, 4096, CLASSES - 1, 7, -100]])
    loss = function(*leaves[:2], target.to(device), linear_bias=leaves[2], **moved(options, device))
    return loss, torch.autograd.grad(loss.sum(), leaves)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"reduction": "none", "label_smoothing": 0.1}, marks=slow),
        pytest.param({"weight": torch.linspace(1, 2, CLASSES), "label_smoothing": 0.3}, marks=slow),
    ],
)
def test_linear_cross_entropy(options):
    with dumped_programs() as texts:
        got = to_cpu(loss_and_gradients("tpu", **options))
    # The CPU's own float32 sums over so many classes are less exact.
    torch.manual_seed(0)
    wide = {k: v.double() if k == "weight" else v for k, v in options.items()}
    want = tree_map(torch.Tensor.float, loss_and_gradients("cpu", dtype=torch.float64, **wide))
    assert_close(got, want)
    assert not any(f"10x{CLASSES}x" in text for text in texts)


@slow
def test_linear_cross_entropy_compiled_and_in_bfloat16():
    function = torch.compile(ops.linear_cross_entropy, fullgraph=True)
    got = loss_and_gradients("tpu", function, torch.bfloat16)
    torch.manual_seed(0)
    assert_close(to_cpu(got), loss_and_gradients("cpu"), rtol=0.02, atol=0.005, check_dtype=False)


@slow
def test_linear_cross_entropy_of_a_frozen_layer_under_autocast():
    def program(device):
        x, target = torch.randn(6, 8).to(device).requires_grad_(), torch.arange(6).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = ops.linear_cross_entropy(x, torch.randn(9, 8).to(device), target)
        return loss, torch.autograd.grad(loss, x)

    assert_close(*on_both(program), rtol=0.02, atol=0.01)


def test_linear_cross_entropy_refuses_bad_input():
    x, target = torch.ones(2, 3, device="tpu"), torch.tensor([1, 2]).to("tpu")
    with pytest.raises(IndexError, match="Target 2 is out of bounds"):
        ops.linear_cross_entropy(x, x, target).item()
    with pytest.raises(ValueError, match=r"target of sizes \[2\]"):
        ops.linear_cross_entropy(x, x, target[:1])
    with pytest.raises(RuntimeError, match="linear_weight"):
        ops.linear_cross_entropy(x, x.T, target)


@slow
def test_pooling_barriers_and_ragged_products():
    x = torch.randn(1, 2, 6, 6, requires_grad=True)
    (pooled := F.max_pool2d(x, 3, 2, 1)).backward(slope := torch.randn(1, 2, 3, 3))
    a, b, sizes = torch.randn(7, 4), torch.randn(3, 4, 2), [2, 0, 5]
    rows = torch.cat([part @ matrix for part, matrix in zip(a.split(sizes), b, strict=True)])
    weights = torch.stack([p.T @ q for p, q in zip(a.split(sizes), rows.split(sizes), strict=True)])
    want = [pooled, x.grad, [a, b], rows, weights]
    x, slope, a, b, rows, sizes = moved([x.detach(), slope, a, b, rows, torch.tensor(sizes)], "tpu")
    with dumped_programs():
        got = [
            ops.max_pool2d(x, 3, 2, 1),
            ops.max_pool2d_backward(slope, x, 3, 2, 1),
            ops.optimization_barrier([a, b]),
            ops.ragged_dot(a, b, sizes),
            ops.ragged_dot_weight_grad(a, rows, sizes),
        ]
    assert_close(to_cpu(got), want)


@slow
@pytest.mark.parametrize("window", [None, 3])
def test_splash_attention(window):
    q, k = torch.randn(1, 4, 20, 8), torch.randn(1, 2, 20, 8)
    mask = torch.ones(20, 20, dtype=torch.bool).tril().triu(-(window or 20))
    got = ops.splash_sdpa(*moved([q, k, k], "tpu"), local_window_size=window, block_q=256)
    assert_close(got.cpu(), F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True))


def test_aligning_a_jagged_tensor():
    rows = [torch.ones(2, 3), torch.ones(3, 3)]
    aligned = ops.align_jagged_to_multiple(
        torch.nested.as_nested_tensor(rows, device="tpu", layout=torch.jagged), 4, 7.0
    )
    assert aligned.values().cpu()[:, 0].tolist() == [1] * 5 + [7] * 3
    assert_close(ops.strip_jagged_padding(aligned).values().cpu(), torch.cat(rows))


def test_the_sparse_core_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"sparse_gather needs the SparseCore"):
        ops.sparse_gather(torch.ones(1))


def collectives():
    dist.init_process_group()
    rank = dist.get_rank()
    x = torch.arange(4.0).view(1, 4).add(10 * rank).to("tpu")
    plans = [[0, 1], [1, 2], [0, 0], [1, 1]] if rank == 0 else [[0, 1], [1, 1], [1, 3], [2, 1]]
    name, blank = dist.group.WORLD.group_name, torch.full((4,), -1.0, device="tpu")
    swapped = ops.ragged_all_to_all(x[0], blank, *torch.tensor(plans).to("tpu"), name)
    ops.recv([blank], 0, 5) if rank else ops.send([x[0]], 1, 5)
    got = ops.all_gather_dim(x, -1), ops.reduce_scatter_dim(x, 1), swapped, blank
    return [part.cpu().flatten().tolist() for part in got]


@slow
def test_collectives():
    joined = [0, 1, 2, 3, 10, 11, 12, 13]
    assert results(collectives, 2) == [
        [joined, [10, 12], [0, 10, -1, -1], [-1] * 4],
        [joined, [14, 16], [1, 2, -1, 11], [0, 1, 2, 3]],
    ]


MOMENTUM = {"lr": 0.1, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}
RIVALS = {
    "adamw": (optimizers.AdamW(0.1, use_bfloat16_moments=False), optim.AdamW, {"lr": 0.1}, 1e-5),
    "narrow adamw": (optimizers.AdamW(0.1), optim.AdamW, {"lr": 0.1}, 5e-3),
    "sgd": (optimizers.Sgd(**MOMENTUM), optim.SGD, MOMENTUM, 1e-5),
    "muon": (optimizers.Muon(0.1), optim.Muon, {"lr": 0.1}, 1e-2),
}


@pytest.mark.parametrize(
    "name", [x if x == "adamw" else pytest.param(x, marks=slow) for x in RIVALS]
)
def test_the_trainer_follows_pytorchs_optimizer(name):
    ours, kind, options, tolerance = RIVALS[name]
    model = nn.Sequential(nn.Linear(4, 3, bias=False))
    trainer = optimizers.SingleTraceTrainer(copy.deepcopy(model).to("tpu"), ours)
    theirs, step = kind(model.parameters(), **options), trainer.make_compiled_train_step()
    for x, y in zip(torch.randn(3, 8, 4), torch.randn(3, 8, 3), strict=True):
        theirs.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        theirs.step()
        assert_close(step(x.to("tpu"), y.to("tpu")).cpu(), loss, rtol=0, atol=5 * tolerance)
    assert_close(to_cpu(trainer.params), dict(model.named_parameters()), rtol=0, atol=tolerance)
    assert list(trainer.param_group.opt_state_m) == ["0_weight"]


@slow
def test_a_trainer_with_no_optimizer_leaves_the_gradients_of_its_own_loss():
    model = nn.Linear(2, 1).to("tpu")
    trainer = optimizers.SingleTraceTrainer(
        model, compute_loss_fn=lambda model, args, kwargs: 3 * model(*args, **kwargs).sum()
    )
    trainer.make_compiled_train_step()({"input": torch.ones(2, device="tpu")})
    assert model.weight.grad.tolist() == [[3, 3]]


@slow
def test_the_properties_of_a_tpu(python):
    program = """
        import torch
        facts = torch.tpu.get_device_properties()
        print(facts.version.name, facts.hbm_bytes_per_chip >> 30, facts.bf16_flops_per_device)
    """
    assert "V7 192 1155000000000000" in python(program, TORCH_TPU_PLATFORM="simulated:tpu7x-1")
