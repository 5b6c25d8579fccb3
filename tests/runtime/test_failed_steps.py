"""A step that fails raises once, and leaves the weights and the optimizer as they were."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests import faults
from tests.support import compiles, on_both, spare_memory, to_cpu

EVERY_OPTIMIZER = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and kind not in (optim.Optimizer, optim.SparseAdam, optim.Muon)
]
FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
POINTS = ("token", "hidden", "label", "beside", "backward", "gradients", "step")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 3)
        self.register_buffer("average", torch.zeros(4))

    def forward(self, tokens):
        x = self.embedding(tokens)
        self.average.lerp_(x.detach().mean(0), 0.1)
        return self.head(self.norm(x).tanh())


def batch(number, device):
    generator = torch.Generator().manual_seed(number)
    return [torch.randint(high, (6,), generator=generator).to(device) for high in (10, 3)]


def stored(model, optimizer):
    # A failure before a batch norm does not stop its count.
    state = {k: v for k, v in model.state_dict().items() if "num_batches" not in k}
    return copy.deepcopy(to_cpu([state, optimizer.state_dict()["state"]]))


@dataclasses.dataclass
class Run:
    optimizer: type
    form: dict
    point: str
    fault: Callable
    bad_step: int = 1
    mode: str = "fused"
    clips: bool = False
    accumulates: bool = False
    scales: bool = False
    compiled: bool = False
    reads_loss: bool = False

    def __call__(self, device):
        model = Tagger().to(device)
        optimizer = self.optimizer(model.parameters(), lr=0.05, **self.form)
        scaler = torch.amp.GradScaler(device.type, init_scale=4.0, enabled=self.scales)
        forward = torch.compile(model) if self.compiled and device.type == "tpu" else model
        errors = []
        for step in range(4):
            try:
                self.step(forward, optimizer, scaler, step, device)
            except (IndexError, RuntimeError) as error:
                errors.append((step, type(error).__name__))
        return errors, stored(model, optimizer)

    def step(self, model, optimizer, scaler, step, device):
        optimizer.zero_grad()
        weight = optimizer.param_groups[0]["params"][-1]
        for part in range(2 if self.accumulates else 1):
            point = self.point if step == self.bad_step and part == self.accumulates else None
            tokens, labels = batch(2 * step + part, device)
            logits = model(tokens + 10 * (point == "token"))
            if point == "hidden":
                logits = self.fault(logits)
            if point == "backward":
                logits.register_hook(self.fault)
            loss = F.cross_entropy(logits, labels + 3 * (point == "label"))
            _metric = self.fault(loss.detach()) if point == "beside" else None
            if self.reads_loss:
                loss.item()
            scaler.scale(loss).backward()
        # On the CPU, an exception inside scaler.step() would spoil the scaler for the next batch.
        if point == "gradients" or (point == "step" and device.type == "cpu"):
            weight.grad.copy_(self.fault(weight.grad))
        if self.clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        with contextlib.ExitStack() as hooks:
            if point == "step":
                spoil = lambda *_: weight.grad.copy_(self.fault(weight.grad)).grad  # noqa: E731
                hooks.enter_context(optimizer.register_step_pre_hook(spoil))
            scaler.step(optimizer)
        scaler.update()


def drawn(seed):
    rng = random.Random(seed)
    kinds = [kind for kind in EVERY_OPTIMIZER if kind is not optim.LBFGS]
    kind, point = kinds[seed % len(kinds)], POINTS[seed % len(POINTS)]
    forms = [{"foreach": False}, {"foreach": True}] + [{"fused": True}] * (kind in FUSED)
    flags = {name: rng.random() < 0.4 for name in ("clips", "accumulates", "scales", "reads_loss")}
    return Run(
        kind,
        rng.choice(forms) | ({"momentum": 0.9} if kind is optim.SGD else {}),
        point,
        rng.choice(list(faults.ERRORS)),
        bad_step=rng.randrange(3),
        mode=rng.choice(["fused", "fused", "strict", "debug"]),
        compiled=seed >= 8 and rng.random() < 0.25,
        **flags,
    )


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 120))]
)
def test_a_failure_anywhere_in_a_step_is_a_skipped_batch(seed):
    torch._dynamo.reset()
    run = drawn(seed)
    with torch.tpu.set_eager_mode(run.mode):
        (errors, state), (expected_errors, expected_state) = on_both(run)
    assert errors == expected_errors, run
    assert [step for step, _ in errors] == [run.bad_step], run
    assert_close(state, expected_state, rtol=1e-3, atol=1e-4, msg=lambda text: f"{run}: {text}")


@pytest.mark.parametrize("fault", [faults.bad_index, faults.failed_compile])
@pytest.mark.parametrize("reentrant", [False, True])
def test_one_bad_part_of_an_accumulation_can_be_skipped(mode, fault, reentrant):
    def program(device):
        layers, skipped = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device), []
        for part in range(4):
            x = torch.randn(3, 4).to(device).requires_grad_()
            try:
                x = fault(x) if part in (0, 2) else x
                layers[1](
                    checkpoint(layers[0], x, use_reentrant=reentrant)
                ).square().sum().backward()
            except (IndexError, RuntimeError):
                skipped.append((part, layers[0].bias.grad is None))
        return skipped, [weight.grad for weight in layers.parameters()]

    assert_close(*on_both(program))


def test_a_hand_written_update_is_never_reached():
    table = torch.ones(5, 2, device="tpu", requires_grad=True)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([5], device="tpu"), table).sum().backward()
    assert table.grad is None


def test_an_embedding_that_renormalises_keeps_its_weight():
    embedding = nn.Embedding(300, 300, max_norm=1.0).to("tpu")
    before = embedding.weight.detach().cpu()
    with pytest.raises(IndexError):
        embedding(torch.tensor([300], device="tpu")).cpu()
    assert_close(embedding.weight.detach().cpu(), before)


def test_gradients_that_failed_earlier_stop_each_step_until_they_are_reset():
    weight = nn.Parameter(torch.ones(3, device="tpu"))
    optimizer = optim.Adam([weight])
    weight.grad = faults.bad_index(torch.ones(3, device="tpu"))
    for _ in range(2):
        with pytest.raises(IndexError):
            optimizer.step()
    assert weight.tolist() == [1, 1, 1]
    assert not optimizer.state


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_that_runs_out_of_memory(mode, steps_before, foreach):
    weights = [nn.Parameter(torch.ones(size, device="tpu")) for size in (8, 1 << 16)]
    optimizer = optim.AdamW(weights, foreach=foreach)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    for _ in range(steps_before):
        optimizer.step()
    before = stored(nn.ParameterList(weights), optimizer)
    with spare_memory(1 << 16), pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_close(stored(nn.ParameterList(weights), optimizer), before, rtol=0, atol=0)
    optimizer.step()
    assert optimizer.state[weights[1]]["step"] == steps_before + 1


@pytest.mark.parametrize("fault", faults.ERRORS)
def test_an_optimizer_that_fails_at_its_last_weight(mode, fault):
    class Failing(optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            last = self.param_groups[0]["params"][-1]
            last.copy_(fault(last))

    weights = [nn.Parameter(torch.ones(size, device="tpu")) for size in (2, 3)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with pytest.raises(faults.ERRORS[fault]):
        Failing(weights, lr=0.5, momentum=0.9).step()
    assert [weight.tolist() for weight in weights] == [[1, 1], [1, 1, 1]]


@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
def test_a_bad_batch_costs_neither_weights_nor_checkpoint(eager_mode, users_options, tmp_path):
    path, model = tmp_path / "model.pt", nn.Embedding(10, 4).to("tpu")
    optimizer = optim.AdamW(model.parameters())

    def step_and_save(token):
        optimizer.zero_grad()
        model(torch.tensor([token]).to("tpu")).sum().backward()
        optimizer.step()
        torch.save(model.state_dict(), path)

    with torch.tpu.set_eager_mode(eager_mode):
        step_and_save(2)
        with pytest.raises(IndexError):
            step_and_save(99)
    assert_close(model.weight.detach().cpu(), torch.load(path, map_location="cpu")["weight"])


# Memory runs out in forward, in backward, or only for a program's scratch.
@pytest.mark.parametrize(
    "mebibytes", [9, *(pytest.param(size, marks=pytest.mark.slow) for size in (3, 5, 11))]
)
@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
def test_a_smaller_batch_follows_one_that_did_not_fit(eager_mode, mebibytes, users_options):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)).to("tpu")
    optimizer, before, done = optim.SGD(model.parameters(), 0.1), to_cpu(model[0].weight), []
    for size in (64, 2):
        with (
            torch.tpu.set_eager_mode(eager_mode),
            spare_memory(mebibytes << 20),
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            optimizer.zero_grad()
            model(torch.randn(size, 8, 32, 32).to("tpu")).flatten(1).sort().values.mean().backward()
            optimizer.step()
            done.append(size)
        if not done:
            assert_close(to_cpu(model[0].weight), before)
    assert done == [2]
    assert model[1].running_var.isfinite().all()


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_lbfgs_goes_back_after_a_failure_but_not_after_an_interruption(error):
    weight = nn.Parameter(torch.ones(3, device="tpu"))
    optimizer, calls = optim.LBFGS([weight], lr=0.1), []

    def closure():
        calls.append(None)
        optimizer.zero_grad()
        if len(calls) == 3 and error is KeyboardInterrupt:
            raise error
        loss = (faults.bad_index(weight) if len(calls) == 3 else weight).square().sum()
        loss.backward()
        return loss

    with pytest.raises(error):
        optimizer.step(closure)
    assert (weight.tolist() == [1, 1, 1]) == (error is IndexError) == (not optimizer.state)


def test_weights_on_the_host_beside_those_on_the_device():
    weights = [nn.Parameter(torch.ones(2, device=device)) for device in ("cpu", "tpu")]
    weights[0].grad = torch.ones(2)
    weights[1].grad = faults.bad_index(torch.ones(2, device="tpu"))
    with pytest.raises(IndexError):
        optim.SGD(weights, lr=0.5).step()
    assert [weight.tolist() for weight in weights] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
def test_guarded_updates_are_still_in_place(eager_mode, program_of):
    weight = nn.Parameter(torch.ones(10, 4).to("tpu"))
    weight.grad = torch.ones(10, 4).to("tpu")
    optimizer = optim.SGD([weight], lr=0.5)

    def update():
        optimizer.step()
        return weight.detach()

    with torch.tpu.set_eager_mode(eager_mode):
        assert "tf.aliasing_output" in program_of(update)


def test_a_skipped_batch_compiles_no_other_optimizer():
    model = nn.Embedding(10, 4).to("tpu")
    optimizer = optim.AdamW(model.parameters())
    for token in (1, 2, 3, 99, 4):
        before = compiles()
        optimizer.zero_grad()
        with contextlib.suppress(IndexError):
            model(torch.tensor([token]).to("tpu")).sum().backward()
            optimizer.step()
        assert token < 4 or compiles() == before


@pytest.mark.parametrize("kind", [optim.AdamW, pytest.param(optim.SGD, marks=pytest.mark.slow)])
def test_a_compiled_optimizer(kind):
    def program(device):
        torch._dynamo.reset()
        model = nn.Linear(3, 2).to(device)
        optimizer, skipped = kind(model.parameters(), lr=0.1), []
        step = torch.compile(optimizer.step) if device.type == "tpu" else optimizer.step
        for number in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 3).to(device)).square().sum().backward()
            try:
                model.bias.grad = (faults.bad_index if number == 2 else abs)(model.bias.grad)
                step()
            except IndexError:
                skipped.append(number)
        return skipped, stored(model, optimizer)

    assert_close(*on_both(program))
