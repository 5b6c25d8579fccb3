"""Each engine's HTTP server, on a two-layer Qwen in float32."""

import collections
import json
import random
import re
import urllib.error

import openai
import pytest
import torch
from torch.testing import assert_close

from tools.servers import serving

from .network import listening, private_network
from .support import (
    EACH_ENGINE,
    WORDS,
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
)

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", EACH_ENGINE, scope="module")]
# Most prompts take several chunks, and eight long requests do not fit in the pool.
SETTINGS = {"dtype": "float32", "sequences": 8, "step_tokens": 32, "pool_tokens": 2048}
(PROMPT,) = random_prompts([40], seed=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen")


@pytest.fixture(scope="module")
def model(folder):
    return make_model(folder)


@pytest.fixture(scope="module")
def start(engine, folder, model, tmp_path_factory):
    variables = {"TORCH_TPU_CACHE_DIR": str(tmp_path_factory.mktemp("programs"))}
    # So SGLang, like vLLM, keeps no room for tokens to come, and batches decodes with prefills.
    arguments = ["--schedule-conservativeness", "0.01", "--enable-mixed-chunk"] * (
        engine == "sglang"
    )
    return lambda isolated=False, **more: serving(
        engine, folder, arguments, variables | more, isolated=isolated, **SETTINGS
    )


@pytest.fixture(scope="module")
def server(start):
    with start() as server:
        server.when_warm = server.metrics()
        yield server


def test_greedy_tokens(server, model):
    check_greedy(server, model, random_prompts([1, 2, 15, 16, 17, 33, *range(20, 130, 8)]), 8)


def test_a_shared_prefix(server, model):
    prompts = [PROMPT + tail for tail in random_prompts([1, 9, 30, 50])]
    server.forget_prefixes()
    answers = at_once(lambda prompt: generate(server, prompt, 8), prompts)
    assert answers == [greedy_on_cpu(model, prompt, 8) for prompt in prompts]


def test_streaming_and_chat(server):
    pieces = [chunk.choices[0] for chunk in complete(server, PROMPT, 40, stream=True)]
    assert len(pieces) > 1
    assert "".join(piece.text for piece in pieces) == complete(server, PROMPT, 40).choices[0].text
    answer = server.client.chat.completions.create(
        model="model", messages=[{"role": "user", "content": "Hello"}], max_tokens=5, n=2
    )
    assert len(answer.choices) == 2
    assert answer.usage.prompt_tokens == len("Hello\n")


def test_seeds(server):
    def draw(seed):
        return tuple(generate(server, PROMPT, 12, 1.0, seed=seed, top_p=0.95))

    alone = [draw(seed) for seed in range(6)]
    assert at_once(draw, range(6)) == alone
    assert len({*alone, draw(None), draw(None)}) == 8


def test_the_answers_to_one_seed_differ_and_repeat(server):
    def draw(seed, n):
        answer = complete(server, PROMPT, 12, 1.0, seed=seed, n=n)
        return [tuple(choice.token_ids) for choice in answer.choices]

    answers = draw(42, 4)
    assert len(set(answers)) == 4
    assert answers == draw(42, 4) == [draw(42 + i, 1)[0] for i in range(4)]


def test_top_k(server, model):
    best = model(torch.tensor([PROMPT])).logits[0, -1].topk(3).indices.tolist()
    answer = complete(server, PROMPT, 1, 2.0, {"top_k": 3}, n=60)
    assert {choice.token_ids[0] for choice in answer.choices} == set(best)


def test_penalties(engine, server, model):
    def adjust(logits, made):
        def repetition(logits, seen):
            lowered = torch.where(logits > 0, logits / 1.3, logits * 1.3)
            return torch.where(torch.isin(torch.arange(WORDS), torch.tensor(seen)), lowered, logits)

        counts = torch.tensor(made, dtype=torch.long).bincount(minlength=WORDS)
        penalty, bias = 0.4 * counts - 1.9 * (counts > 0), (torch.arange(WORDS) == 7) * 4.0
        if engine == "vllm":
            return repetition(logits + bias, PROMPT + made) - penalty
        return repetition(logits - penalty, made) + bias

    options = {"frequency_penalty": 0.4, "presence_penalty": -1.9, "logit_bias": {"7": 4}}
    tokens = generate(server, PROMPT, 40, extra={"repetition_penalty": 1.3}, **options)
    assert tokens == greedy_on_cpu(model, PROMPT, 40, adjust)
    assert max(collections.Counter(tokens).values()) > 2


def test_min_tokens(server):
    extra = {"ignore_eos": False, "min_tokens": 5}
    tokens = generate(server, PROMPT, 20, extra=extra, logit_bias={"0": 100})
    assert len(tokens) == 6
    assert tokens.index(0) == 5


def test_min_tokens_gives_way_to_a_grammar_that_is_complete(engine, server):
    grammar = {"structured_outputs": {"regex": "ab"}} if engine == "vllm" else {"regex": "ab"}
    extra = grammar | {"ignore_eos": False, "min_tokens": 9, "stop_token_ids": [77]}
    choice = complete(server, PROMPT, 20, extra=extra, logprobs=1, logit_bias={"77": 50}).choices[0]
    assert (choice.text, choice.finish_reason) == ("ab", "stop")
    # Only vLLM tells the grammar of the request's own stop tokens.
    assert choice.token_ids[-1] == (77 if engine == "vllm" else 0)
    assert choice.logprobs.token_logprobs[-1] > -100


def test_logprobs_of_the_prompt_and_the_answer(server, model):
    # Letters, since the API names tokens by their text.
    (prompt,) = random_prompts([70], words=90)
    others = [lambda: complete(server, prompt, 6, logprobs=2, echo=True)]
    others += [lambda: complete(server, PROMPT, 30)] * 3
    choice = at_once(lambda request: request(), others)[0].choices[0]
    tokens = torch.tensor(prompt + choice.token_ids)
    expected = model(tokens[None]).logits[0, :-1].log_softmax(1).detach()
    assert choice.logprobs.token_logprobs[0] is None
    own = torch.tensor(choice.logprobs.token_logprobs[1:])
    assert_close(own, expected.gather(1, tokens[1:, None])[:, 0], rtol=0, atol=1e-4)
    for top, row in zip(choice.logprobs.top_logprobs[1:], expected, strict=True):
        assert min(abs(value - row.topk(2).values).min() for value in top.values()) < 1e-4


def test_structured_output(server):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    answer = server.client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": "Pick one."}],
        max_tokens=300,
        seed=0,
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": schema}},
    )
    assert json.loads(answer.choices[0].message.content)["colour"] in ("red", "green")


def test_many_requests_compile_nothing(server):
    choose = random.Random(0)
    prompts = random_prompts([choose.randint(1, 200) for _ in range(200)])
    check_steady(server, prompts, [choose.randint(1, 24) for _ in prompts])


def test_a_full_pool_preempts_and_resumes(server, model):
    before, prompts = preemptions(server), random_prompts(range(150, 230, 10), seed=2)
    answers = at_once(lambda prompt: generate(server, prompt, 200), prompts)
    assert preemptions(server) > before
    assert answers == [greedy_on_cpu(model, prompt, 200) for prompt in prompts]


BAD_REQUESTS = [
    ({"prompt": [1] * 600}, "context length"),
    ({"prompt": [1, WORDS]}, str(WORDS)),
    ({"prompt": "a<extra>"}, str(WORDS)),
    ({"prompt": [1, -1]}, "-1|greater than or equal to 0"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": 1, "top_p": 1.5}, "top_p"),
    ({"temperature": 1, "extra": {"top_k": -5}}, "top_k"),
    ({"frequency_penalty": 9}, "frequency_penalty"),
    ({"logit_bias": {str(WORDS): 1}}, "logit_bias"),
    ({"extra": {"stop_token_ids": [WORDS + 9], "min_tokens": 2}}, "stop_token_ids"),
    ({"logprobs": 21}, "logprobs"),
]


def test_a_bad_request_fails_alone(server, model):
    good = complete(server, PROMPT, 400, stream=True)
    for options, cause in BAD_REQUESTS:
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(server, **{"prompt": PROMPT, "count": 4} | options)
    text = "".join(chunk.choices[0].text for chunk in good)
    again = complete(server, PROMPT, 400).choices[0]
    assert text == again.text
    assert again.token_ids == greedy_on_cpu(model, PROMPT, 400)


# With a word of the refusal, if there is one. SGLang's own route checks less than OpenAI's.
ODD_REQUESTS = {
    "vllm": [
        ({"bad_words": ["<extra>"]}, None),
        ({"repetition_penalty": 1e300, "top_k": 2**62}, None),
        ({"allowed_token_ids": [0], "min_tokens": 2}, None),
        ({"logit_bias": {"3": float("nan")}}, None),
    ],
    "sglang": [
        ({"sampling_params": {"temperature": 1e300, "logit_bias": {"3": 1e300}}}, None),
        ({"sampling_params": {"max_new_tokens": 2.0}}, None),
        ({"input_ids": [[1], [2]], "return_logprob": True, "token_ids_logprob": [[], []]}, None),
        ({"input_ids": [[]]}, "empty"),
        ({"return_logprob": True, "logprob_start_len": -5}, "logprob_start_len"),
        ({"return_logprob": True, "logprob_start_len": [0]}, "logprob_start_len"),
        ({"return_logprob": True, "token_indices_to_pool": []}, "token_indices_to_pool"),
        ({"session_params": {"id": ["a"]}}, "id"),
        ({"sampling_params": {"max_new_tokens": 1.5}}, "max_new_tokens"),
        ({"sampling_params": {"logit_bias": {"3": "high"}}}, "logit_bias"),
        ({"sampling_params": {"json_schema": {"type": "object"}}}, "json_schema"),
        ({"sampling_params": {"stop": [["a"]]}}, "stop"),
        ({"sampling_params": {"stop_regex": "("}}, "stop_regex"),
        ({"sampling_params": {"top_k": 1e30}}, "top_k"),
        ({"sampling_params": {"n": 20000}}, "n must"),
        ({"sampling_params": {"is_normalized": True}}, "is_normalized"),
        ({"sampling_params": {"stream_interval": "often"}, "stream": True}, "stream_interval"),
    ],
}


def test_no_request_ends_the_server(engine, server, model):
    route, usual = {
        "vllm": ("/v1/completions", {"model": "model", "prompt": [1, 2]}),
        "sglang": ("/generate", {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 2}}),
    }[engine]
    for body, cause in ODD_REQUESTS[engine]:
        try:
            answer = server.fetch(route, usual | body)
        except urllib.error.HTTPError as error:
            assert error.code == 400, body
            answer = error.read().decode()
        assert ('"error"' in answer and cause in answer) if cause else '"error"' not in answer, body
    controls = ["start_expert_distribution_record", "resume_memory_occupation"]
    for control in controls if engine == "sglang" else []:
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            server.fetch(f"/{control}", {})
        assert f"does not support {control}" in refusal.value.read().decode()
    assert generate(server, PROMPT, 8) == greedy_on_cpu(model, PROMPT, 8)


def test_an_unsupported_option_is_named(engine, server):
    with pytest.raises(Exception, match="400") as error:
        if engine == "vllm":
            complete(server, PROMPT, 4, logprobs=1, extra={"logprob_token_ids": [3]})
        server.fetch("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [3]})
    message = str(error.value) if engine == "vllm" else error.value.read().decode()
    assert re.search("does not support (logprob_token_ids|token_ids_logprob)", message)


def test_a_client_that_leaves_is_dropped(server, model):
    def launches_of(request):
        before = server.metrics()["launches"]
        request()
        return server.metrics_at_rest()["launches"] - before

    def leave():
        with complete(server, PROMPT, 460, stream=True) as stream:
            next(stream)

    assert launches_of(leave) < launches_of(lambda: complete(server, PROMPT, 460)) / 2
    assert generate(server, PROMPT, 8) == greedy_on_cpu(model, PROMPT, 8)


def test_a_restart_compiles_nothing_and_listens_on_loopback(server, start, model):
    assert re.search(r"tpu warm-up 1/\d+", server.log())
    # It comes last, so this covers all the requests above.
    assert server.metrics()["compiles"] == server.when_warm["compiles"] > 20
    # A TPU has one owner.
    server.process.terminate()
    server.process.wait(60)
    with (
        private_network() as isolated,
        start(isolated, SGLANG_RETURN_ORIGINAL_LOGPROB="1") as again,
    ):
        assert generate(again, PROMPT, 8) == greedy_on_cpu(model, PROMPT, 8)
        check_logprobs(complete(again, PROMPT, 8, 0.5, logprobs=1).choices[0], model, PROMPT)
        assert again.metrics()["compiles"] == 0
        assert not isolated or listening() == {"127.0.0.1"}
