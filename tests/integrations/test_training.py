"""Whole training loops against the CPU."""

import pytest
import torch
from torch.testing import assert_close

from examples.mingpt.model import GPT
from tests.for_tpu import compiling_for_tpu
from tests.small_models import TRAINING_STEPS, eager
from tests.support import PROJECT, compiles, total

LAYERS = 3
TRAIN = PROJECT / "examples/mingpt/train.py"


def training(device, dtype=torch.float32, dropout=0.0):
    """Yields minGPT's losses, unread, under a learning rate that changes with every step."""
    torch.manual_seed(0)
    model = GPT(40, 16, LAYERS, 48, 3, dropout).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    while True:
        text = (torch.randint(40, (8, 1)) + 3 * torch.arange(17)) % 40
        loss = model.loss(text[:, :-1].to(device), text[:, 1:].to(device))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss


def losses(steps, count):
    return [next(steps).item() for _ in range(count)]


@pytest.mark.parametrize(
    "mode", [pytest.param("debug", marks=pytest.mark.slow), "strict", "fused"], indirect=True
)
def test_loss_follows_the_cpu(mode):
    want, got = losses(training("cpu"), 20), losses(training("tpu"), 20)
    assert want[-1] < want[0] - 1
    assert_close(got, want, rtol=0, atol=1e-3)


def test_bfloat16_learns_as_on_the_cpu():
    want, got = (losses(training(device, torch.bfloat16), 12) for device in ("cpu", "tpu"))
    # Within two steps of bfloat16 at a loss between 2 and 4.
    assert_close(got, want, rtol=0, atol=2 * 2**-6)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fused_settles_after_three_steps(dropout):
    steps = training("tpu", dropout=dropout)
    for _ in range(3):
        next(steps)
    before, launches = compiles(), total("launches")
    for _ in range(20):
        next(steps)
    assert compiles() == before
    assert 20 <= total("launches") - launches <= 20 * (6 + 4 * LAYERS)


@pytest.mark.parametrize("name", ["mlp", "gru", "cnn"])
def test_other_models_follow_the_cpu(name):
    def run(device):
        torch.manual_seed(0)
        step = TRAINING_STEPS[name](device, eager)
        return [step().item() for _ in range(4)]

    assert_close(run("tpu"), run("cpu"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("eager_mode", ["fused", pytest.param("strict", marks=pytest.mark.slow)])
def test_every_program_compiles_for_real_tpus(eager_mode, generations):
    with torch.tpu.set_eager_mode(eager_mode), compiling_for_tpu(*generations) as programs:
        before = compiles()
        got = losses(training("tpu"), 4)
        compiled = compiles() - before
    assert len(programs) == compiled > 0
    assert not any("f64" in text for text in programs)
    assert_close(got, losses(training("cpu"), 4), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_example_runs_with_default_compiler_options(python, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("naïve café\r\n" * 40, encoding="utf-8-sig", newline="")
    sizes = ["--steps=200", "--context=32", "--width=48", "--heads=3", "--sample=40"]
    output = python([TRAIN, text, *sizes], TORCH_TPU_COMPILER_OPTIONS=None, PYTHONUTF8="1")
    assert "naïve café\n" in output
    assert "0 CPU fallbacks" in output


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"short", "needs more than"), (b"\xff\xfeh\0", "not UTF-8"), (None, "No such file")],
)
def test_the_example_names_a_bad_text(python, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in python([TRAIN, tmp_path / "text"], status=1)


def test_padding_a_short_prompt_changes_no_token():
    model, ids = GPT(40, 4, 1, 48, 3), torch.tensor([[7, 21]])
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    tokens = model.generate(ids, temperature=1e-4)
    for _ in range(5):
        ids = torch.cat([ids, model(ids[:, -4:])[:, -1:].argmax(-1)], dim=1)
        assert next(tokens) == ids[0, -1]
    assert len(ids[0, 2:].unique()) > 1
