"""transformers and PEFT, on small models with random weights."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    pipeline,
)

from tests.integrations.support import on_each, tiny_llama
from tests.support import compiles, to_cpu

PROMPTS = torch.tensor([[0, 0, 5, 9], [3, 8, 21, 34]])
ROWS = (torch.arange(1, 33)[:, None] + 3 * torch.arange(8)) % 64
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


def generate(model, device, **options):
    ids = PROMPTS.to(device)
    return model.generate(ids, attention_mask=ids != 0, **{"max_new_tokens": 3} | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"cache_implementation": "static"},
        pytest.param(
            {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2}, marks=pytest.mark.slow
        ),
        pytest.param({"num_beams": 2, "cache_implementation": "static"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_generate_gives_the_cpus_tokens(options):
    got, want = on_each(lambda device: generate(tiny_llama().to(device), device, **options))
    assert got.tolist() == want.tolist()
    assert len(want[:, 4:].unique()) > 2


def test_sampling_follows_the_cpus_probabilities():
    """The random streams differ, so the draws are compared as a distribution."""
    draws = 2000

    def sample(device, seed=0):
        model = tiny_llama().to(device)
        torch.manual_seed(seed)
        output = model.generate(
            PROMPTS[1:].to(device),
            max_new_tokens=1,
            num_return_sequences=draws,
            do_sample=True,
            temperature=0.7,
            top_k=10,
            top_p=0.9,
            output_scores=True,
            return_dict_in_generate=True,
        )
        return output.sequences[:, -1].cpu(), output.scores[0][0].softmax(0)

    (tokens, got), (_, want) = on_each(sample)
    assert_close(got, want)
    shares = tokens.bincount(minlength=64) / draws
    assert ((shares - want).abs() <= 5 * (want * (1 - want) / draws).sqrt()).all()
    assert tokens.equal(sample("tpu")[0]) and not tokens.equal(sample("tpu", seed=1)[0])


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_a_static_cache_with_ids_on_the_cpu_needs_no_program_a_token():
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 30}
    before = compiles()
    got, want = on_each(lambda device: generate(tiny_llama().to(device), "cpu", **options))
    assert got.tolist() == want.tolist()
    assert compiles() - before <= 6


@pytest.fixture
def saved(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(tmp_path)
    tiny_llama(num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_pipeline_runs_on_the_device(saved):
    def run(device):
        generator = pipeline("text-generation", saved, device=device)
        return generator("w3 w8", max_new_tokens=2, do_sample=False)

    got, want = on_each(run)
    assert got == want


def split(second):
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    return dict.fromkeys(first, 0) | {"model.layers.1": second}


@pytest.mark.parametrize(
    ("device_map", "places"),
    [
        ("tpu", {"tpu:0"}),
        ("auto", {"tpu:0", "tpu:1"}),
        (split(1), {"tpu:0", "tpu:1"}),
        (split("cpu"), {"tpu:0", "meta"}),
        (split("disk"), {"tpu:0", "meta"}),
    ],
    ids=["tpu", "auto", "two devices", "cpu offload", "disk offload"],
)
def test_device_map_places_the_model(saved, tmp_path, device_map, places):
    if device_map == split(1) and torch.tpu.device_count() < 2:
        pytest.skip("needs two devices")
    model = AutoModelForCausalLM.from_pretrained(
        saved, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    found = {str(weight.device) for weight in model.parameters()}
    assert found <= places if device_map == "auto" else found == places
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(saved)(PROMPTS).logits
        assert_close(model(PROMPTS.to(model.device)).logits.cpu(), want)


def fit(model, device, folder, resume=None, save_steps=4, **options):
    """Returns the loss of each step."""
    arguments = TrainingArguments(
        folder / device,
        use_cpu=device == "cpu",
        max_steps=8,
        save_steps=save_steps,
        logging_steps=1,
        learning_rate=1e-2,
        disable_tqdm=True,
        dataloader_pin_memory=device != "cpu",
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 2 * 2**-7)])
def test_trainer_follows_the_cpu_and_resumes(tmp_path, bf16, tolerance):
    dtypes = []

    def run(device, resume=None):
        model = tiny_llama()
        model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.append(logits.dtype))
        return fit(model, device, tmp_path, resume, bf16=bf16, eval_strategy="epoch")

    got, want = on_each(run)
    assert set(dtypes) == {torch.bfloat16 if bf16 else torch.float32}
    assert got[-1] < got[0] - 0.5
    assert_close(got, want, rtol=tolerance, atol=0)
    whole, dtypes[:] = len(dtypes) // 2, []
    assert_close(run("tpu", str(tmp_path / "tpu/checkpoint-4")), got, rtol=1e-5, atol=0)
    assert len(dtypes) == whole // 2


@pytest.mark.parametrize("checkpoint", [4, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resumed_trainer_draws_the_same_dropout(tmp_path, checkpoint):
    def weights(resume=None):
        model = tiny_llama(attention_dropout=0.5)
        fit(model, "tpu", tmp_path, resume, save_steps=checkpoint)
        return to_cpu(model.state_dict())

    want, folder = weights(), tmp_path / f"tpu/checkpoint-{checkpoint}"
    assert_close(weights(str(folder)), want, rtol=0, atol=1e-6)
    # A checkpoint from another device has no such file.
    (folder / "tpu_rng_state_0.pth").unlink()
    assert not torch.equal(weights(str(folder))["lm_head.weight"], want["lm_head.weight"])


@pytest.mark.slow
def test_trainer_in_float16(tmp_path):
    dtypes = []

    def run(device):
        model = tiny_llama()
        model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.append(logits.dtype))
        return fit(model, device, tmp_path, fp16=device == "tpu")

    got, want = on_each(run)
    assert (dtypes[0], dtypes[-1]) == (torch.float16, torch.float32)
    assert_close(got, want, rtol=4 * 2**-10, atol=0)
    assert torch.load(tmp_path / "tpu/checkpoint-4/scaler.pt")["scale"] > 1


def test_lora_trains_saves_and_merges(tmp_path):
    def run(device):
        model = get_peft_model(tiny_llama(), LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16))
        losses = fit(model, device, tmp_path, gradient_checkpointing=True)
        adapter = tmp_path / device / "checkpoint-8"
        # PEFT reads an adapter through the accelerator unless it is told otherwise.
        through = "cpu" if device == "cpu" else None
        loaded = PeftModel.from_pretrained(tiny_llama().to(device), adapter, torch_device=through)
        with torch.no_grad():
            logits = model.eval()(ROWS.to(device)).logits
            merged = loaded.merge_and_unload()(ROWS.to(device)).logits
        assert_close(merged.cpu(), logits.cpu(), rtol=1e-4, atol=1e-4)
        return losses, logits

    (got, logits), (want, cpu_logits) = on_each(run)
    assert_close(got, want, rtol=1e-4, atol=0)
    assert_close(logits, cpu_logits, rtol=0, atol=1e-3)
    assert (logits - tiny_llama()(ROWS).logits).abs().max() > 0.1
    for_the_cpu = PeftModel.from_pretrained(tiny_llama(), tmp_path / "tpu/checkpoint-8")
    assert_close(for_the_cpu(ROWS).logits, logits, rtol=1e-4, atol=1e-4)
