"""Models made on the spot, the CPU's answers, and requests through the `openai` client."""

import concurrent.futures
import random
import re
import urllib.error

import pytest
import tokenizers
import torch
import transformers

from tools.servers import ENGINES

WORDS = 500
# One worker of pytest's takes all of an engine's tests, so that they can share a server.
EACH_ENGINE = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES]
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0 + i / 8 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}


def make_model(folder, kind="qwen3", auto=transformers.AutoModelForCausalLM, **changes):
    """Two layers, whose weights are large enough that the next token depends on all the context."""
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    model = auto.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model.eval()


def make_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = ["<end>", *letters, *(f"<{i}>" for i in range(WORDS - 1 - len(letters)))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    # As some real tokenizers do, it has a token that the model lacks.
    tokenizer.add_tokens(["<extra>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}\n{% endfor %}",
    )


def random_prompts(lengths, seed=0, words=WORDS):
    choose = random.Random(seed)
    return [[choose.randrange(1, words) for _ in range(length)] for length in lengths]


@torch.no_grad()
def greedy_on_cpu(model, prompt, count, adjust=lambda logits, made: logits):
    def rule(tokens, logits):
        return adjust(logits[0], tokens[0, len(prompt) :].tolist())[None]

    tokens = torch.tensor([prompt])
    options = {"do_sample": False, "eos_token_id": [], "attention_mask": torch.ones_like(tokens)}
    made = model.generate(tokens, max_new_tokens=count, logits_processor=[rule], **options)
    return made[0, len(prompt) :].tolist()


def complete(server, prompt, count, temperature=0, extra=None, model="model", **options):
    return server.client.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=count,
        temperature=temperature,
        extra_body={"ignore_eos": True, "return_token_ids": True} | (extra or {}),
        **options,
    )


def generate(server, *arguments, **options):
    return complete(server, *arguments, **options).choices[0].token_ids


def at_once(function, items, clients=16):
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        return list(pool.map(function, items))


def check_greedy(server, model, prompts, count):
    """Alone and batched, each with no prefix in the cache and then with one."""
    expected = [greedy_on_cpu(model, prompt, count) for prompt in prompts]
    for clients in (1, len(prompts)):
        server.forget_prefixes()
        for hit in (False, True):
            answers = at_once(lambda prompt: complete(server, prompt, count), prompts, clients)
            assert [answer.choices[0].token_ids for answer in answers] == expected
            for prompt, answer in zip(prompts, answers, strict=True):
                cached = getattr(answer.usage.prompt_tokens_details, "cached_tokens", 0)
                # The cache keeps whole pages.
                assert bool(cached) == (hit and len(prompt) > 16)


def check_logprobs(choice, model, prompt, temperature=1.0):
    """Of an answer's tokens, whichever were drawn."""
    tokens = torch.tensor([*prompt, *choice.token_ids])
    logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1].detach() / temperature
    expected = logits.log_softmax(1).gather(1, tokens[len(prompt) :, None])[:, 0]
    actual = torch.tensor(choice.logprobs.token_logprobs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def status_of(server, path, body):
    try:
        return 200, server.fetch(path, body)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def preemptions(server):
    if server.engine == "sglang":
        return server.log().count("KV cache pool is full")
    return float(
        re.search(r"^vllm:num_preemptions_total\S* (\S+)", server.fetch("/metrics"), re.M)[1]
    )


def check_steady(server, prompts, counts, more_kinds=()):
    """Requests of every kind, from 16 clients, compile nothing and leave the memory as it was."""
    kinds = [
        {},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1.0, "seed": 3, "extra": {"top_k": 20}},
        {"frequency_penalty": 0.5, "logprobs": 2},
        *more_kinds,
    ]

    def one(i):
        options = kinds[i % len(kinds)]
        if i % 11:
            assert len(generate(server, prompts[i], counts[i], **options)) == counts[i]
            return
        with complete(server, prompts[i], 100, stream=True, **options) as left:
            next(left)

    before, early = server.metrics(), len(prompts) // 4
    at_once(one, range(early))
    resident = server.resident_bytes()
    at_once(one, range(early, len(prompts)))
    after = server.metrics_at_rest()
    assert after["launches"] > before["launches"] + len(prompts) / 2
    assert after["fallbacks"] == {}
    for name in ("compiles", "disk_hits"):
        assert after[name] == before[name], name
    # The last step's tokens are kept, and perhaps their logprobs.
    assert after["memory_allocated"] <= before["memory_allocated"] + 16384
    assert server.resident_bytes() < resident * 1.03
