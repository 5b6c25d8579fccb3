"""Experts, quantized weights, adapters, drafts and windows, together, through each server."""

import contextlib
import copy
import random
import re
import shutil

import openai
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.servers import DRAFTS, serving, smollm2

from .quantizing import quantize
from .support import (
    EACH_ENGINE,
    at_once,
    check_greedy,
    check_logprobs,
    check_steady,
    complete,
    generate,
    greedy_on_cpu,
    make_model,
    preemptions,
    random_prompts,
    status_of,
)

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", EACH_ENGINE, scope="module")]
SMALL = {"dtype": "float32", "sequences": 4, "step_tokens": 16}
ADAPTERS = {
    "vllm": ["--enable-lora", "--max-loras", "2", "--max-lora-rank", "8"],
    "sglang": [
        *("--enable-lora", "--max-loras-per-batch", "2", "--max-lora-rank", "8"),
        *("--lora-target-modules", "all", "--schedule-conservativeness", "0.01"),
    ],
}
LOADING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROMPTS = random_prompts([1, 9, 17, 40, 70, 100])


def make_adapter(model, folder, targets, rank=4, **options):
    """Returns the model with it."""
    config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder)
    return adapted.eval()


def load(server, name, folder, verb="load"):
    route = "/v1" * (server.engine == "vllm") + f"/{verb}_lora_adapter"
    return status_of(server, route, {"lora_name": name, "lora_path": str(folder)})


def named(server, adapter):
    return "model" if adapter is None else "model:" * (server.engine == "sglang") + adapter


def check_adapters(server, model, folder, targets):
    """There are more adapters than slots."""
    models = {
        None: model,
        "a": make_adapter(model, folder / "a", targets, lora_alpha=3),
        "b": make_adapter(model, folder / "b", ["v_proj"], 8, use_rslora=True),
        "c": make_adapter(model, folder / "c", targets[1:], 1),
    }
    before = server.metrics()["compiles"]
    for name in "abc":
        assert load(server, name, folder / name)[0] == 200
    cases = [(name, prompt) for prompt in PROMPTS[1:5] for name in models]
    expected = [greedy_on_cpu(models[name], prompt, 10) for name, prompt in cases]
    assert len(set(map(tuple, expected[:4]))) == 4
    for clients in (1, 16):
        answers = at_once(
            lambda x: generate(server, x[1], 10, model=named(server, x[0])), cases, clients
        )
        assert answers == expected
    assert server.metrics()["compiles"] == before


@pytest.fixture(scope="module")
def folder(engine, tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def model(folder):
    """Only its first layer has a window."""
    windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}
    sizes = EXPERTS | {"shared_expert_intermediate_size": 64}
    make_model(folder, "qwen2_moe", **sizes, **windows)
    return quantize(folder, "awq")


@pytest.fixture(scope="module")
def server(engine, folder, model):
    settings = SMALL | {"sequences": 4, "step_tokens": 32, "pool_tokens": 640}
    with serving(engine, folder, ADAPTERS[engine] + DRAFTS[engine], LOADING, **settings) as server:
        yield server


def test_greedy_tokens(server, model):
    assert at_once(lambda prompt: generate(server, prompt, 30), PROMPTS) == [
        greedy_on_cpu(model, prompt, 30) for prompt in PROMPTS
    ]


def test_adapters(server, model, tmp_path):
    check_adapters(server, model, tmp_path, ATTENTION)


def test_drafts_save_steps_and_change_nothing(server, model):
    def launches_with(penalty):
        def adjust(logits, made):
            return logits - penalty * torch.tensor(made).long().bincount(minlength=len(logits))

        before = server.metrics_at_rest()["launches"]
        tokens = generate(server, PROMPTS[1], 100, frequency_penalty=penalty)
        assert tokens == greedy_on_cpu(model, PROMPTS[1], 100, adjust)
        return server.metrics_at_rest()["launches"] - before

    # The first text soon repeats, and the second never does.
    assert launches_with(-2) < launches_with(2) / 2
    check_logprobs(complete(server, [5, 6] * 9, 40, 1.0, logprobs=1).choices[0], model, [5, 6] * 9)


def test_drafts_under_a_grammar(engine, server):
    pattern = "(ab){9}c"
    extra = {"structured_outputs": {"regex": pattern}} if engine == "vllm" else {"regex": pattern}
    answer = complete(server, "ababab", 40, extra=extra | {"ignore_eos": False})
    assert re.fullmatch(pattern, answer.choices[0].text)


def test_a_bad_adapter_fails_alone(server, model, tmp_path):
    other = make_model(tmp_path / "other", hidden_size=32)
    make_adapter(other, tmp_path / "narrow", ATTENTION)
    make_adapter(model, tmp_path / "wide", ATTENTION, 9)
    make_adapter(model, tmp_path / "dora", ATTENTION, use_dora=True)
    make_adapter(model, tmp_path / "head", ["lm_head"])
    for name in ("cut", "nan"):
        make_adapter(model, tmp_path / name, ATTENTION)
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(b"\x10" * 99)
    file = tmp_path / "nan/adapter_model.safetensors"
    save_file({name: x * torch.nan for name, x in load_file(file).items()}, file)
    causes = {
        "narrow": "for another model",
        "wide": "rank is 9",
        "dora": "use_dora",
        "head": "lm_head",
        "cut": "cannot be read",
        "nan": "not finite",
        "absent": "No adapter",
    }
    good = complete(server, PROMPTS[3], 200, stream=True)
    for name, cause in causes.items():
        status, message = load(server, name, tmp_path / name)
        assert status in (400, 404) and cause in message
    make_adapter(model, tmp_path / "gone", ATTENTION)
    assert [load(server, "gone", tmp_path / "gone", verb)[0] for verb in ("load", "unload")] == [
        200
    ] * 2
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match="wide"):
        complete(server, PROMPTS[3], 4, model=named(server, "wide"))
    text = "".join(chunk.choices[0].text for chunk in good)
    assert text == complete(server, PROMPTS[3], 200).choices[0].text


def mixed_load(server, model, folder, count):
    for name in "xyz":
        make_adapter(model, folder / name, ATTENTION)
        assert load(server, name, folder / name)[0] == 200
    choose, before = random.Random(0), preemptions(server)
    prompts = random_prompts([choose.randint(1, 200) for _ in range(count)])
    counts = [250 if i % 100 < 8 else choose.randint(1, 16) for i in range(count)]
    check_steady(server, prompts, counts, [{"model": named(server, name)} for name in "xyz"])
    assert preemptions(server) > before


def test_mixed_requests_compile_nothing(server, model, tmp_path):
    mixed_load(server, model, tmp_path, 100)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "simulated"])
def test_500_mixed_requests(engine, folder, model, tmp_path, platform):
    variables = LOADING | {"TORCH_TPU_PLATFORM": platform}
    settings = SMALL | {"sequences": 16, "step_tokens": 32, "pool_tokens": 1024}
    with serving(engine, folder, ADAPTERS[engine], variables, **settings) as server:
        mixed_load(server, model, tmp_path, 500)
        assert generate(server, PROMPTS[3], 20) == greedy_on_cpu(model, PROMPTS[3], 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "ranks"),
    [
        ("mixtral", "compressed int4 with zeros", 2),
        ("olmoe", None, 1),
        ("qwen3_moe", "at load", 1),
        ("qwen3_moe", "fp8 blocks", 1),
        ("llama", "gptq", 2),
        ("llama", "fp8", 1),
        ("llama", "compressed int8", 1),
    ],
)
def test_other_models_and_formats(engine, tmp_path, kind, name, ranks):
    changes = {"mixtral": {"num_local_experts": 4}, "llama": {}}.get(kind, EXPERTS)
    if name == "fp8 blocks":
        changes = changes | {"moe_intermediate_size": 96}
    if kind == "olmoe":
        changes = changes | {"num_key_value_heads": 4}
    model = make_model(tmp_path, kind, **changes)
    model = quantize(tmp_path, name) if name else model
    arguments = ADAPTERS[engine] + ["--quantization", "fp8"] * (name == "at load")
    with serving(engine, tmp_path, arguments, LOADING, ranks=ranks, **SMALL) as server:
        check_greedy(server, model, PROMPTS, 12)
        dense = ["gate_proj", "up_proj", "down_proj"] * (kind == "llama")
        check_adapters(server, model, tmp_path, ATTENTION + dense)


@contextlib.contextmanager
def cache_of_float8():
    """transformers then rounds its keys and values as such a cache does."""
    from transformers.cache_utils import DynamicCache

    update = DynamicCache.update

    def rounded(cache, keys, values, *more, **options):
        narrow = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
        return update(cache, *narrow, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DynamicCache, "update", rounded)
        yield


@pytest.mark.slow
def test_a_cache_of_float8(engine, tmp_path):
    model = make_model(tmp_path)
    with serving(engine, tmp_path, ["--kv-cache-dtype", "fp8_e4m3"], **SMALL) as server:
        answers = at_once(lambda prompt: generate(server, prompt, 12), PROMPTS)
    assert answers != [greedy_on_cpu(model, prompt, 12) for prompt in PROMPTS]
    with cache_of_float8():
        assert answers == [greedy_on_cpu(model, prompt, 12) for prompt in PROMPTS]


@pytest.mark.slow
def test_smollm2(engine, tmp_path):
    folder = shutil.copytree(smollm2(), tmp_path / "model")
    plain = load_file(folder / "model.safetensors")
    save_file({name: x.float() for name, x in plain.items()}, folder / "model.safetensors")
    model = quantize(folder, "at load")
    adapted = make_adapter(model, tmp_path / "a", [*ATTENTION, "up_proj"], lora_alpha=1)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = words(
        ["The capital of France is", "One, two, three. One, two, three. One,"]
    ).input_ids
    arguments = [*ADAPTERS[engine], *DRAFTS[engine], "--quantization", "fp8"]
    with serving(engine, folder, arguments, LOADING, **SMALL | {"step_tokens": 32}) as server:
        assert load(server, "a", tmp_path / "a")[0] == 200
        cases = [(name, prompt) for name in (None, "a") for prompt in prompts]
        answers = at_once(lambda x: generate(server, x[1], 24, model=named(server, x[0])), cases)
    assert answers == [greedy_on_cpu(adapted if name else model, x, 24) for name, x in cases]
