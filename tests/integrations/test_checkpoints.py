"""Published checkpoints, loaded by name, against the CPU."""

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.testing import assert_close
from transformers import AutoFeatureExtractor, AutoTokenizer, pipeline

from examples.common.images import Shapes
from tests.integrations.support import on_each

slow = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = ["The capital of France is", "translate English to German: The house is small."]


def sentences(name, side="right"):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))


def prompts(name):
    return sentences(name, "left")


def pictures(_):
    return {"pixel_values": 4 * Shapes(224).batch(1)[0] - 2}


def chirp():
    seconds = np.arange(16000, dtype=np.float32) / 16000
    return 0.3 * np.sin(2 * np.pi * 300 * seconds * (1 + seconds))


def sound(name):
    extractor = AutoFeatureExtractor.from_pretrained(name)
    return dict(extractor(chirp(), sampling_rate=16000, return_tensors="pt"))


CHECKPOINTS = {
    SMOL: ("AutoModelForCausalLM", prompts),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", prompts),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", sentences),
    "distilbert/distilbert-base-uncased": ("AutoModelForMaskedLM", sentences),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", pictures),
    "microsoft/resnet-50": ("AutoModelForImageClassification", pictures),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", sound),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", sentences),
    "sentence-transformers/all-mpnet-base-v2": ("AutoModel", sentences),
    "FacebookAI/roberta-base": ("AutoModelForMaskedLM", sentences),
    "facebook/dinov2-small": ("AutoModel", pictures),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", sound),
}
QUICK = "sentence-transformers/all-MiniLM-L6-v2"


def load(name, device, dtype="float32"):
    kind, inputs_for = CHECKPOINTS[name]
    inputs = {key: value.to(device) for key, value in inputs_for(name).items()}
    model = getattr(transformers, kind).from_pretrained(name, dtype=dtype, device_map=device)
    return model, inputs


@torch.no_grad()
def outputs(name, device, dtype="float32"):
    model, inputs = load(name, device, dtype)
    if model.config.is_encoder_decoder:
        rows = len(inputs[model.main_input_name])
        inputs["decoder_input_ids"] = torch.tensor([[0, 37, 512]] * rows, device=device)
    return model(**inputs)[0]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != QUICK)) for n in CHECKPOINTS]
)
def test_outputs_match(name):
    got, want = on_each(lambda device: outputs(name, device))
    assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item())


@slow
def test_bfloat16_is_as_near_to_float32_as_on_the_cpu():
    exact = outputs(SMOL, "cpu")
    got, want = on_each(lambda device: outputs(SMOL, device, "bfloat16"))
    assert got.dtype == torch.bfloat16
    assert (got - exact).norm() < 1.5 * (want - exact).norm()


@slow
def test_lora_in_bfloat16_on_ragged_batches(users_options):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    words = ["The", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog."] * 3

    def fine_tune(device):
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="bfloat16")
        model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3)
        losses = []
        for length in (17, 20, 18, 19):
            texts = [" ".join(words[:length]), " ".join(words[3 : length - 4])]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    got, want = on_each(fine_tune)
    assert got == pytest.approx(want, rel=0.01)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMOL, {}),
        (SMOL, {"cache_implementation": "static"}),
        ("distilbert/distilgpt2", {}),
        ("distilbert/distilgpt2", {"num_beams": 2}),
        ("google-t5/t5-small", {}),
        ("google-t5/t5-small", {"num_beams": 2}),
        ("google-t5/t5-small", {"cache_implementation": "static"}),
        ("openai/whisper-tiny", {"language": "en"}),
    ],
    ids=str,
)
def test_greedy_tokens_are_equal(name, options):
    def run(device):
        model, inputs = load(name, device)
        return model.generate(**inputs, max_new_tokens=4, do_sample=False, **options).tolist()

    got, want = on_each(run)
    assert got == want


@slow
@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_a_long_greedy_answer_is_equal():
    def run(device):
        model, _ = load(SMOL, device)
        options = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
        return model.generate(**prompts(SMOL), max_new_tokens=32, **options).tolist()

    got, want = on_each(run)
    assert got == want
    assert "France is Paris" in AutoTokenizer.from_pretrained(SMOL).decode(got[0])


def assert_same_answers(got, want):
    assert len(got) == len(want) > 0
    for ours, theirs in zip(got, want, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("task", "name", "question", "options"),
    [
        ("fill-mask", "distilbert/distilbert-base-uncased", "Paris is in [MASK].", {}),
        ("image-classification", "microsoft/resnet-50", Image.radial_gradient("L"), {}),
        ("image-classification", "google/vit-base-patch16-224", Image.radial_gradient("L"), {}),
        (
            "automatic-speech-recognition",
            "openai/whisper-tiny",
            [chirp()],
            {"generate_kwargs": {"max_new_tokens": 3, "num_beams": 1}},
        ),
        ("text-generation", SMOL, SENTENCES[0], {"max_new_tokens": 2, "do_sample": False}),
    ],
    ids=["distilbert", "resnet", "vit", "whisper", "smollm2"],
)
def test_pipelines_answer_as_on_the_cpu(task, name, question, options):
    assert_same_answers(
        *on_each(lambda d: pipeline(task, name, device=d, dtype="float32")(question, **options))
    )
