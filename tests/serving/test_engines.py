"""The engines started otherwise: as libraries, on two ranks, with real weights, or not at all."""

import inspect
import json
import os
import random
import subprocess
import textwrap

import openai
import pytest
import torch
import transformers

from tests.for_tpu import topology
from tests.release.test_docs import blocks
from tests.support import PROJECT
from tools.servers import environment, python_of, serving, smollm2
from torch_tpu import _C

from .network import listening, private_network
from .quantizing import FORMATS
from .support import (
    EACH_ENGINE,
    LONGROPE,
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

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", EACH_ENGINE)]
SMALL = {"sequences": 2, "step_tokens": 16}
OFFLINE = {
    "vllm": """
        llm = vllm.LLM(folder, dtype="bfloat16", max_num_seqs=2, max_num_batched_tokens=16)
        params = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        result = [answer.outputs[0].token_ids for answer in answers], list(listening())
    """,
    "sglang": """
        llm = sglang.Engine(
            model_path=folder, dtype="bfloat16", max_running_requests=2, chunked_prefill_size=16
        )
        params = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        answers = llm.generate(input_ids=prompts, sampling_params=params)
        result = [answer["output_ids"] for answer in answers], list(listening())
        llm.shutdown()
    """,
}


def run(engine, folder, *parts, isolated=False, **variables):
    """Runs statements in the engine's environment, and returns the `result` that they set."""
    body = textwrap.indent("\n".join(map(textwrap.dedent, parts)), "    ")
    script, answer = folder / "script.py", folder / "result.json"
    script.write_text(
        f"import json\nif __name__ == '__main__':\n    folder = {str(folder)!r}\n{body}\n"
        f"    open({str(answer)!r}, 'w').write(json.dumps(result))\n"
    )
    child = subprocess.run(
        [python_of(engine), script],
        env=environment(variables, isolated=isolated),
        capture_output=True,
        timeout=600,
    )
    assert child.returncode == 0, (child.stdout + child.stderr).decode()[-6000:]
    return json.loads(answer.read_text())


def test_as_a_library_in_bfloat16(engine, tmp_path):
    """The engines' own classes read this model's window and rotary embedding otherwise."""
    rope = {"rope_type": "dynamic", "factor": 8.0}
    model = make_model(tmp_path, "mistral", sliding_window=20, rope_parameters=rope)
    prompts = random_prompts([3, 30, 70])
    parts = f"import subprocess, {engine}\nprompts = {prompts}", inspect.getsource(listening)
    with private_network() as isolated:
        answers, addresses = run(engine, tmp_path, *parts, OFFLINE[engine], isolated=isolated)
    assert not isolated or addresses == ["127.0.0.1"]
    tokens = [torch.tensor([p + answer]) for p, answer in zip(prompts, answers, strict=True)]
    exact = torch.cat([model(row).logits[0, -13:-1] for row in tokens])
    rounded = torch.cat([model.bfloat16()(row).logits[0, -13:-1] for row in tokens])
    # A near tie may go either way, by as much as bfloat16 moves two logits on the CPU.
    loss = exact.amax(1) - exact.gather(1, torch.tensor(answers).view(-1, 1))[:, 0]
    assert loss.max() <= 2 * (rounded - exact).abs().max()
    assert (loss == 0).float().mean() > 0.8


@pytest.mark.slow
def test_the_docs_code_runs(engine, tmp_path):
    make_model(tmp_path)
    (block,) = [block for block in blocks("serving.md") if f"import {engine}" in block]
    assert run(engine, tmp_path, "model = folder", block, "result = isinstance(text, str)")


REFUSALS = {
    "vllm": """
        from vllm import EngineArgs
        from vllm.config import KVEventsConfig
        def configure(**options):
            EngineArgs(**{"model": folder} | options).create_engine_config()
        cases = {
            "pipeline parallelism": {"pipeline_parallel_size": 2},
            "--kv-cache-dtype fp8_inc": {"kv_cache_dtype": "fp8_inc"},
            "other than ngram": {
                "speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}
            },
            "desc_act": {"model": folder + "/ordered"},
            "quantization (awq) at load": {"quantization": "awq"},
            "--max-model-len 65": {"model": folder + "/longrope", "max_model_len": 65},
            "KV events": {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True)},
        }
        configure(kv_events_config=KVEventsConfig(True, endpoint="tcp://*:5557"))
    """,
    "sglang": """
        from sglang.srt.server_args import ServerArgs
        from sglang.srt.plugins import load_plugins
        load_plugins()
        def configure(**options):
            ServerArgs(**{"model_path": folder} | options).resolve_once()
        cases = {
            "--pp-size 2": {"pp_size": 2},
            "--kv-cache-dtype nvfp4": {"kv_cache_dtype": "nvfp4"},
            "--speculative-algorithm EAGLE": {"speculative_algorithm": "EAGLE"},
            "desc_act": {"model_path": folder + "/ordered"},
            "--attention-backend triton": {"attention_backend": "triton"},
            "--context-length 65": {"model_path": folder + "/longrope", "context_length": 65},
            "KV events": {"kv_events_config": '{"publisher": "zmq"}'},
        }
    """,
}


# Checks that need the engine's modules but no server, and so share the refusals' process.
EXTRAS = {
    "vllm": """
        import pathlib, sys
        plugin = pathlib.Path(folder, "site", "plugin-1.dist-info")
        plugin.mkdir(parents=True)
        (plugin / "METADATA").write_text("Name: plugin")
        (plugin / "entry_points.txt").write_text("[vllm.logits_processors]\\nmine = plugin:Mine")
        sys.path.append(str(plugin.parent))
        result["plugin:Mine"] = "accepted"
        try:
            configure()
        except NotImplementedError as error:
            result["plugin:Mine"] = str(error)
    """,
    "sglang": """
        import types
        from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
        from torch_tpu.integrations._sglang.choices import _allowed

        class LikeOutlines(BaseGrammarObject):
            tokens = [40, 41]
            def allocate_vocab_mask(self, vocab_size, batch_size, device):
                return torch.ones(batch_size, vocab_size, dtype=torch.bool)
            def fill_vocab_mask(self, mask, row):
                mask[row, self.tokens] = False
            def apply_vocab_mask(self, logits, mask):
                logits[mask] = -torch.inf

        request = types.SimpleNamespace(grammar=LikeOutlines())
        assert _allowed(request, 70).tolist() == [0, 3 << 8, 0]
        assert _allowed(request, 41) is None and request.to_finish.status_code == 400
    """,
}


def test_features_are_refused_by_name(engine, tmp_path):
    make_model(tmp_path)
    make_model(tmp_path / "ordered", quantization_config=FORMATS["gptq"][0] | {"desc_act": True})
    make_model(tmp_path / "longrope", "llama", rope_parameters=dict(LONGROPE))
    attempts = """
        import torch
        configure()
        result = dict.fromkeys(cases, "accepted")
        for name, options in cases.items():
            try:
                configure(**options)
            except (NotImplementedError, ValueError) as error:
                result[name] = str(error)
        assert not torch.tpu.is_initialized()
    """
    for name, message in run(engine, tmp_path, REFUSALS[engine], attempts, EXTRAS[engine]).items():
        assert name in message and ("does not support" in message or name == "KV events")


PLATFORM = {
    "vllm": "from vllm.platforms import current_platform",
    "sglang": "from sglang.srt.platforms import current_platform",
}


def test_another_version_is_refused(engine, tmp_path):
    (tmp_path / f"{engine}-9.1.dist-info").mkdir()
    (tmp_path / f"{engine}-9.1.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: 9.1\n")
    with pytest.raises(AssertionError, match=rf"serves with {engine} [\d.]+, but 9.1 is installed"):
        run(engine, tmp_path, PLATFORM[engine])


@pytest.mark.slow
def test_switching_off(engine, tmp_path):
    own = {"VLLM_TARGET_DEVICE": "cpu"} if engine == "vllm" else {"SGLANG_USE_CPU_ENGINE": "1"}
    # SGLang's CPU platform needs a torchvision that loads, so only its choice is checked.
    ask = {
        "vllm": "from vllm.platforms import resolve_current_platform_cls_qualname as choose",
        "sglang": "from _systole.engines import sglang_platform as choose",
    }[engine]
    for variables, active in (({}, True), ({"TORCH_TPU_PLATFORM": "none"}, False), (own, False)):
        chosen = run(engine, tmp_path, ask, "result = str(choose())", **variables)
        assert ("torch_tpu" in chosen) == active


@pytest.mark.slow
def test_two_ranks(engine, tmp_path):
    model = make_model(tmp_path)
    settings = {"dtype": "float32", "ranks": 2, "sequences": 8, "step_tokens": 32}
    with (
        private_network() as isolated,
        serving(engine, tmp_path, isolated=isolated, **settings) as server,
    ):
        warm = server.metrics()
        check_greedy(server, model, random_prompts(range(1, 120, 6)), 8)
        # Ranks that drew different tokens would go on from different contexts.
        for answer in at_once(lambda _: complete(server, [5, 6], 20, 1.0, logprobs=1), range(4)):
            check_logprobs(answer.choices[0], model, [5, 6])
        assert not isolated or listening() == {"127.0.0.1"}
        assert server.metrics()["compiles"] == warm["compiles"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {}),
        (
            "qwen3",
            {
                "use_sliding_window": True,
                "sliding_window": 20,
                "max_window_layers": 2,
                "layer_types": ["full_attention", "sliding_attention"],
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 128,
                    "attention_factor": 1.6,
                },
            },
        ),
        ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 128}}),
        (
            "llama",
            {
                "rope_parameters": LONGROPE
                | {"short_factor": LONGROPE["long_factor"], "factor": 3.0}
            },
        ),
        (
            "gemma2",
            {
                "sliding_window": 20,
                "attn_logit_softcapping": 2.0,
                "query_pre_attn_scalar": 16,
                "hidden_act": "gelu_pytorch_tanh",
            },
        ),
    ],
)
def test_other_architectures(engine, tmp_path, kind, changes):
    model = make_model(tmp_path, kind, **changes)
    with serving(engine, tmp_path, dtype="float32", **SMALL) as server:
        check_greedy(server, model, random_prompts([3, 30, 70]), 24)


@pytest.mark.slow
@pytest.mark.parametrize(
    "generations", [(), pytest.param(("v5e", "v6e"), marks=pytest.mark.libtpu)], ids=str
)
def test_lowered_for_a_tpu(engine, tmp_path, generations):
    """The programs run here with the kernel in Pallas's interpreter, and then go to libtpu."""
    model, dumps = make_model(tmp_path), tmp_path / "programs"
    (tmp_path / "sitecustomize.py").write_text(
        "import torch\nfrom torch_tpu import _C, _settings\n"
        "_settings.assign(lowered_for=_C.Target.named('tpu'))\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "TORCH_TPU_DUMP_DIR": str(dumps)}
    settings = SMALL | {"dtype": "float32", "pool_tokens": 1024}
    with serving(engine, tmp_path, (), variables, **settings) as server:
        for prompt in random_prompts([3, 40]):
            assert generate(server, prompt, 8) == greedy_on_cpu(model, prompt, 8)
    texts = [path.read_text() for path in dumps.iterdir()]
    assert any("tpu_custom_call" in text for text in texts)
    for generation in generations:
        for text in texts:
            topology(generation).compile(text, _C.Target.named("tpu").options)


@pytest.mark.slow
def test_smollm2(engine, tmp_path):
    folder = smollm2()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(folder)((PROJECT / "LICENSE").read_text())
    words = [token for token in text.input_ids if token > 400]
    prompts = [words[i * 70 :][: 3 + i * i // 2] for i in range(20)]
    choose = random.Random(0)
    load = random_prompts([choose.randint(1, 96) for _ in range(200)], words=40000)
    # With the options that a user has, not the tests' cheap ones.
    variables = {"TORCH_TPU_CACHE_DIR": str(tmp_path), "TORCH_TPU_COMPILER_OPTIONS": ""}
    settings = {"dtype": "float32", "sequences": 16, "step_tokens": 128}
    with serving(engine, folder, (), variables, **settings) as server:
        check_greedy(server, model, prompts, 16)
        check_steady(server, load, [choose.randint(1, 16) for _ in load])
    with serving(engine, folder, (), variables, **settings) as server:
        assert generate(server, prompts[9], 16) == greedy_on_cpu(model, prompts[9], 16)
        assert server.metrics()["compiles"] == 0


@pytest.mark.slow
def test_a_server_names_the_model_that_it_refuses(engine, tmp_path):
    make_model(tmp_path, "phimoe", num_local_experts=4)
    refusal = pytest.raises(RuntimeError, match=r"does not support .*TransformersMoE")
    with refusal, serving(engine, tmp_path, **SMALL):
        pass


@pytest.mark.slow
def test_further_front_ends_check_requests_too(engine, tmp_path):
    make_model(tmp_path)
    option = "--api-server-count" if engine == "vllm" else "--tokenizer-worker-num"
    with serving(engine, tmp_path, [option, "2"], **SMALL) as server:
        with pytest.raises(openai.BadRequestError, match="outside"):
            complete(server, "a<extra>", 4)
        seeded = complete(server, [5, 6], 20, 1.0, seed=1, n=3).choices
        assert len({tuple(choice.token_ids) for choice in seeded}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_sliding_windows_free_their_pages(engine, tmp_path, kind):
    """The pool is far too small for both sequences if each layer kept all its pages."""
    if engine == "sglang":
        pytest.skip("SGLang gives an outside platform one pool, whose pages are all kept")
    changes = {"query_pre_attn_scalar": 16, "hidden_act": "gelu_pytorch_tanh"}
    model = make_model(tmp_path, kind, sliding_window=20, **changes if kind == "gemma2" else {})
    pool, prompts = {"mistral": 256, "gemma2": 1152}[kind], random_prompts([200, 190])
    with serving(engine, tmp_path, dtype="float32", pool_tokens=pool, **SMALL) as server:
        answers = at_once(lambda prompt: generate(server, prompt, 250), prompts)
        assert preemptions(server) == 0
    assert answers == [greedy_on_cpu(model, prompt, 250) for prompt in prompts]
