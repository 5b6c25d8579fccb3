"""Each example, from its command line to its inference."""

import importlib
import re
from statistics import mean
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

from examples.common.images import Shapes
from tests.for_tpu import compiling_for_tpu
from tests.integrations.support import losses, on_each
from tests.support import PROJECT, compiles

slow = pytest.mark.slow
TEXT = "--batch=4 --context=16 --sample=4"
EXAMPLES = {
    "mingpt": f"mingpt {TEXT} --layers=1",
    "llama": f"llama {TEXT}",
    "qwen": f"qwen {TEXT}",
    "qwen-moe": f"qwen --size=tiny-moe {TEXT}",
    "resnet": "resnet --batch=16 --side=16",
    "dlrm": "dlrm",
    "unet": "unet --batch=2 --sample=1 --sample-steps=2 --lr=1e-3",
}
STEPS, FIRST = 24, 5


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in EXAMPLES]


def logs(example, command, *arguments):
    return on_each(lambda device: example(command, "--log-every=1", "--device", device, *arguments))


def falls(values):
    return mean(values[-4:]) < 0.9 * mean(values[:2])


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text("The heart fills, and then it empties again. " * 30)
    return tmp_path / "story.txt"


@pytest.fixture
def command_of(story):
    """The language models get a text that does not change with the project."""
    return lambda name: EXAMPLES[name].replace(TEXT, f"{TEXT} {story.name}")


@pytest.mark.parametrize("name", cases(*EXAMPLES))
def test_it_learns_as_on_the_cpu_and_stops_compiling(example, command_of, name):
    got, want = logs(example, command_of(name), f"--steps={STEPS}")
    assert len(losses(got)) == STEPS
    assert falls(losses(got))
    assert_close(losses(got)[:FIRST], losses(want)[:FIRST], rtol=0, atol=1e-3)
    assert ", 0 compiles once warm" in got


def test_a_late_compile_is_reported(example):
    assert re.search(", [1-9] compiles once warm", example("dlrm --steps=1 --batch=3"))


@pytest.mark.parametrize("name", cases("dlrm"))
@pytest.mark.parametrize("flag", ["--mode=strict", "--compile"])
def test_other_modes_give_the_same_losses(example, command_of, name, flag):
    torch.compiler.reset()
    command = f"{command_of(name)} --steps={FIRST} --log-every=1"
    got = example(command, flag)
    assert_close(losses(got), losses(example(command, "--device=cpu")), rtol=0, atol=1e-3)
    assert ", 0 compiles once warm" in got


@pytest.mark.parametrize("name", cases("dlrm"))
def test_bfloat16_learns_as_on_the_cpu(example, command_of, name):
    command = f"{command_of(name)} --steps={STEPS} --log-every=1"
    got, want = map(losses, logs(example, command, "--dtype=bfloat16"))
    assert falls(got)
    # Two steps of bfloat16.
    assert_close(got[:3], want[:3], rtol=2 * 2**-7, atol=0)
    assert want != losses(example(command, "--device=cpu"))


@slow
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_program_compiles_for_real_tpus(example, command_of, name, dtype, generations):
    with compiling_for_tpu(*generations) as programs:
        before = compiles()
        example(command_of(name), "--steps=3", "--dtype", dtype)
        compiled = compiles() - before
    assert len(programs) == compiled > 0


@pytest.mark.parametrize("name", ["mingpt", pytest.param("llama", marks=slow)])
def test_a_longer_sample_needs_no_more_programs(example, command_of, name):
    def programs(tokens):
        before = compiles()
        example(command_of(name), "--steps=0", "--prompt=The", f"--sample={tokens}")
        return compiles() - before

    programs(5)
    # A longer static cache is another shape, for the prompt and for the tokens after it.
    assert programs(40) <= 4


@slow
@pytest.mark.parametrize(
    ("command", "millions"),
    [
        ("mingpt --size=124m", 85),  # Without GPT-2's vocabulary and positions.
        ("mingpt --size=1.5b", 1476),
        ("llama --size=135m", 135),
        ("llama --size=1b", 1236),
        ("llama --size=8b", 8030),
        ("qwen --size=0.6b", 596),
        ("qwen --size=8b", 8191),
        ("qwen --size=30b-a3b", 30532),
        ("resnet --size=18", 11.2),  # With a head of four classes.
        ("resnet --size=50", 23.5),
        ("resnet --size=152", 58.2),
        ("dlrm --size=kaggle", 416),
        ("dlrm --size=terabyte", 16641),
        ("unet --size=cifar", 35.7),
        ("unet --size=celeba", 113.7),
    ],
)
def test_real_sizes_have_their_parameters(example, monkeypatch, command, millions):
    def count(model, *_, **__):
        raise SystemExit(sum(weight.numel() for weight in model.parameters()))

    module = importlib.import_module(f"examples.{command.split()[0]}.train")
    monkeypatch.setattr(module, "train", count)
    monkeypatch.setattr("examples.dlrm.train.Simulated", lambda tables, _: Mock(tables=tables))
    with pytest.raises(SystemExit) as stop, torch.device("meta"):
        example(command)
    assert stop.value.code / 1e6 == pytest.approx(millions, rel=0.01)


@slow
@pytest.mark.parametrize("name", ["llama", "qwen", "resnet", "dlrm", "unet"])
def test_it_runs_as_a_script_from_any_folder(python, command_of, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = command_of(name).split()[1:]
    assert "0 CPU fallbacks" in python([PROJECT / f"examples/{name}/train.py", *flags, "--steps=2"])


@slow
@pytest.mark.parametrize(
    "command",
    ["mingpt --model=distilbert/distilgpt2", "llama --model=HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_pretrained_language_models_are_fine_tuned(example, story, command):
    got, want = map(losses, logs(example, f"{command} {TEXT} --steps=3", story))
    assert got[-1] < got[0] < 7
    assert_close(got, want, rtol=0, atol=1e-3)


@slow
def test_mingpt_computes_what_gpt2_does():
    from transformers import AutoModelForCausalLM

    from examples.mingpt import gpt2

    model, tokenizer = gpt2.load("distilbert/distilgpt2", 16)
    ids = torch.tensor([tokenizer.encode("The capital of France is")])
    want = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")(ids).logits
    assert_close(model.tpu()(ids.tpu()).cpu(), want, rtol=1e-4, atol=1e-4)


@pytest.fixture
def pictures(tmp_path):
    shapes = Shapes(24)
    for i, (image, label) in enumerate(zip(*shapes.batch(40), strict=True)):
        folder = tmp_path / "pictures" / shapes.classes[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(folder / f"{i}.PNG")
    (folder / "._0.PNG").write_bytes(b"macOS leaves these")
    return tmp_path / "pictures"


def test_resnet_learns_a_folder_of_images(example, pictures):
    ring = next(pictures.glob("ring/[0-9]*"))
    output = example(
        EXAMPLES["resnet"], pictures, "--steps=60", "--log-every=1", "--classify", ring
    )
    assert falls(losses(output))
    assert f"{ring}: ring" in output


@slow
def test_a_pretrained_resnet_gets_a_new_head_only_to_train(example, pictures):
    command = "resnet --model=microsoft/resnet-50 --side=64 --batch=4"
    ring = next(pictures.glob("ring/[0-9]*"))
    got, want = on_each(lambda d: example(command, "--steps=0", "--classify", ring, "--device", d))
    assert got.startswith(want)
    assert want.startswith(f"{ring}: ") and not want.endswith(": ring\n")
    got, want = map(losses, logs(example, command, pictures, "--steps=1"))
    assert_close(got, want, rtol=0, atol=1e-3)
    assert got[0] < 2


@slow
def test_a_pretrained_unet_is_fine_tuned_on_a_folder(example, pictures, tmp_path):
    command = "unet --model=google/ddpm-cifar10-32 --batch=2 --sample=2 --sample-steps=2 --steps=1"
    got, want = map(losses, logs(example, command, pictures))
    assert_close(got, want, rtol=0, atol=1e-4)
    assert got[0] < 0.2
    assert Image.open(tmp_path / "samples.png").size == (64, 32)


def test_dlrm_takes_weights_from_a_folder(example, tmp_path):
    trained = example("dlrm --steps=100 --device=cpu --checkpoint=run.pt")
    save_file(torch.load("run.pt")["model"], "model.safetensors")
    loaded = example("dlrm --steps=0 --model", tmp_path)
    got, want = (float(re.search("accuracy (.*?)%", text)[1]) for text in (loaded, trained))
    assert want > 75
    assert got == pytest.approx(want, abs=3)
