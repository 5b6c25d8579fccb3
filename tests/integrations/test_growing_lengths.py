"""New lengths stop compiling, in unmodified code and from a cold cache."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.for_tpu import compiling_for_tpu
from tests.integrations.support import on_each, tiny_llama
from tests.support import compiles
from torch_tpu import _C

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def cold():
    torch._dynamo.reset()
    _C.clear_caches()


def deep_llama():
    """Deep enough that its layers become programs of their own."""
    return tiny_llama(num_hidden_layers=4, initializer_range=0.1)


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize("make", [deep_llama, pytest.param(smollm2, marks=slow)])
def test_generate_with_a_growing_cache(make):
    models = {device: make().to(device) for device in ("tpu", "cpu")}

    def count(lengths, tokens):
        before = compiles()
        for length in lengths:
            prompt = torch.randint(20, 64, (1, length))
            options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
            got, want = (m.generate(prompt.to(d), **options).tolist() for d, m in models.items())
            assert got == want
        return compiles() - before

    assert count([7], tokens=200) <= 30
    assert count([3, 12, 16, 21, 5, 33, 40, 9, 27, 45], tokens=6) <= 10


def train(model, device, lengths, transform=lambda model: model):
    model.to(device).train()
    optimizer, forward, losses = torch.optim.AdamW(model.parameters()), transform(model), []
    for length in lengths:
        tokens = torch.randint(1, 64, (4, length)).to(device)
        loss = forward(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("order", "transform", "most"),
    [
        pytest.param(list, lambda model: model, 30, id="eager"),
        pytest.param(sorted, lambda model: model, 30, id="eager, ascending", marks=slow),
        pytest.param(list, torch.compile, 15, id="compiled", marks=slow),
        pytest.param(list, lambda m: torch.compile(m, dynamic=True), 15, id="dynamic", marks=slow),
    ],
)
def test_training_on_sixty_lengths(order, transform, most):
    lengths = order(random.Random(0).sample(range(20, 121), 60))
    want = train(deep_llama(), "cpu", lengths)
    before = compiles()
    assert_close(train(deep_llama(), "tpu", lengths, transform), want, rtol=1e-4, atol=0)
    assert compiles() - before <= most


@pytest.mark.parametrize("layers", [2, pytest.param(4, marks=slow)])
def test_trainer_with_batches_padded_to_their_longest_row(tmp_path, layers):
    rows = [torch.randint(1, 64, (int(n),)) for n in torch.randint(5, 121, (120,))]

    def collate(batch):
        ids = pad_sequence(batch, batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    def fit(device):
        arguments = TrainingArguments(
            tmp_path / device,
            use_cpu=device == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=device != "cpu",
        )
        trainer = Trainer(tiny_llama(num_hidden_layers=layers), arguments, collate, rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    before = compiles()
    assert_close(*on_each(fit), rtol=1e-4, atol=0)
    assert compiles() - before <= 30


def test_the_experts_loads_stop_compiling():
    """Each expert gets another number of tokens at each step."""

    def losses(device):
        experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4)).to(device)
        for _ in range(60):
            x, route = torch.randn(160, 8).to(device), torch.rand(160, 4).mul(torch.rand(4) + 3)
            route, y = route.to(device).argmax(1), torch.zeros_like(x)
            for number, expert in enumerate(experts):
                (rows,) = torch.where(route == number)
                y = y.index_add(0, rows, expert(x[rows]))
            y.square().mean().backward()
            counts.append(compiles())
        return [weight.grad for weight in experts.parameters()]

    counts = []
    assert_close(*on_each(losses), rtol=1e-4, atol=1e-5)
    assert counts[59] == counts[20]


@pytest.mark.parametrize(
    "generations",
    [pytest.param((), id="here"), pytest.param(("v5e", "v6e"), marks=[pytest.mark.libtpu, slow])],
)
def test_bounded_programs_lowered_for_a_tpu(generations):
    want = train(tiny_llama(), "cpu", [21, 37, 30])
    with compiling_for_tpu(*generations, dynamic_shapes=True) as texts:
        model = tiny_llama()
        assert_close(train(model, "tpu", [21, 37, 30]), want, rtol=1e-4, atol=0)
        model.generate(torch.randint(1, 64, (1, 7)).to("tpu"), max_new_tokens=5)
    assert any("x128x" in text for text in texts) and not any("x37x" in text for text in texts)
