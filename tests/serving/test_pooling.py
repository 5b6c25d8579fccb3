"""Embedding, reranking and classification models, through each server."""

import json
import random
import string

import openai
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from tools.servers import downloaded, serving

from .support import EACH_ENGINE, at_once, make_model, random_prompts, status_of

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", EACH_ENGINE)]
SMALL = {"dtype": "float32", "sequences": 4, "step_tokens": 64}
TEXTS = ["A cat sat on the mat.", "a", "Paris is the capital of France, and its largest city. " * 2]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def make_encoder(folder, auto, kind="bert", **changes):
    model = make_model(folder, kind, auto, **{"max_position_embeddings": 64} | changes)
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        file.unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return model


def state_pooling(folder, mode):
    stages = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in stages]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))


def embed(server, inputs, **options):
    answer = server.client.embeddings.create(model="model", input=inputs, **options)
    return torch.tensor([item.embedding for item in answer.data])


@torch.no_grad()
def check_embeddings(server, model, prompts, pool, normalizes=True):
    states = [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts]
    expected, before = torch.stack([pool(rows) for rows in states]), server.metrics()
    expected = F.normalize(expected) if normalizes else expected
    assert_close(embed(server, prompts), expected, rtol=0, atol=1e-5)
    for clients in (1, 16):
        each = at_once(lambda prompt: embed(server, [prompt])[0], prompts, clients)
        assert_close(torch.stack(each), expected, rtol=0, atol=1e-5)
    assert server.metrics()["compiles"] == before["compiles"]
    assert server.metrics()["fallbacks"] == {}


@torch.no_grad()
def check_ranking(server, folder, query, documents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = CLASSIFIER.from_pretrained(folder)
    expected = torch.cat(
        [model(**tokenizer(query, x, return_tensors="pt")).logits[0] for x in documents]
    )
    body = {"model": "model", "query": query, "documents": documents, "use_activation": False}
    answer = json.loads(server.fetch("/v1/rerank", body))
    results = answer["results"] if server.engine == "vllm" else answer
    scores = {x["index"]: x.get("relevance_score", x.get("score")) for x in results}
    assert_close(
        torch.tensor([scores[i] for i in range(len(documents))]), expected, rtol=0, atol=1e-4
    )


def test_embeddings(engine, tmp_path):
    model = make_encoder(tmp_path, transformers.AutoModel)
    state_pooling(tmp_path, "mean_tokens")
    with serving(engine, tmp_path, **SMALL) as server:
        prompts = random_prompts([1, 2, 16, 17, 33, 50, 55, 7, 50], words=31)
        # With a prefix in common, which two-way attention must not take from a cache.
        prompts.append(prompts[-1][:40])
        with pytest.raises(openai.BadRequestError, match="length"):
            embed(server, [[5] * 100])
        assert status_of(server, "/v1/completions", {"model": "model", "prompt": "a"})[0] in (
            400,
            404,
        )
        # vLLM normalizes only if the model says so.
        check_embeddings(server, model, prompts, lambda x: x.mean(0), engine == "sglang")


def test_reranking(engine, tmp_path):
    make_encoder(tmp_path, CLASSIFIER, num_labels=1)
    choose = random.Random(0)
    documents = [" ".join(choose.choices(string.ascii_lowercase, k=n)) for n in (1, 9, 40, 20, 5)]
    with serving(engine, tmp_path, **SMALL) as server:
        check_ranking(server, tmp_path, "a b c", documents)


@pytest.mark.slow
def test_roberta_on_two_ranks(engine, tmp_path):
    changes = {
        "pad_token_id": 0,
        "max_position_embeddings": 64,
        "position_embedding_type": "absolute",
    }
    model = make_encoder(tmp_path, transformers.AutoModel, "xlm-roberta", **changes)
    with serving(engine, tmp_path, ranks=2, **SMALL) as server:
        check_embeddings(server, model, random_prompts([1, 20, 50], words=31), lambda x: x[0])


@pytest.mark.slow
def test_a_decoder_that_embeds(engine, tmp_path):
    model = make_model(tmp_path, is_matryoshka=True).model
    arguments = ["--runner", "pooling"] if engine == "vllm" else ["--is-embedding"]
    with serving(engine, tmp_path, arguments, **SMALL) as server:
        prompts = random_prompts([1, 20, 70, 200])
        check_embeddings(server, model, prompts, lambda x: x[-1])
        assert_close(
            embed(server, prompts, dimensions=8), F.normalize(embed(server, prompts)[:, :8])
        )


@pytest.mark.slow
def test_a_decoder_that_classifies(engine, tmp_path):
    model = make_model(tmp_path, "qwen2", CLASSIFIER, num_labels=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    route = "/classify" if engine == "vllm" else "/v1/classify"
    with serving(engine, tmp_path, **SMALL) as server:
        answer = json.loads(server.fetch(route, {"model": "model", "input": TEXTS}))
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.softmax(1) for text in TEXTS]
    assert_close(torch.tensor([x["probs"] for x in answer["data"]]), torch.cat(expected).detach())


@pytest.mark.slow
def test_minilm(engine):
    folder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    with serving(engine, folder, dtype="float32", sequences=4) as server:
        model = transformers.AutoModel.from_pretrained(folder)
        check_embeddings(server, model, prompts, lambda x: x.mean(0))


@pytest.mark.slow
def test_minilm_reranks(engine):
    folder = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    with serving(engine, folder, dtype="float32", sequences=4) as server:
        check_ranking(server, folder, "What is the capital of France?", TEXTS)
