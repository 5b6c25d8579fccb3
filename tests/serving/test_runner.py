"""The serving core with no engine, on a small model that also runs on the CPU."""

import dataclasses
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.distributed.ranks import on_threads
from tests.support import total
from torch_tpu import _C, _settings
from torch_tpu._serving.attention import CacheShape, Layer
from torch_tpu._serving.batches import Chunk
from torch_tpu._serving.generation import Generator
from torch_tpu._serving.runner import Limits, Setup
from torch_tpu._serving.sampling import Edit, Sampler, Sampling
from torch_tpu._serving.tracing import TracedFunction, boundary

from .support import at_once

WORDS, LENGTH = 50, 64
CACHE = CacheShape(layers=3, page_size=16, heads=1, features=8, dtype=torch.float32)


class Model(nn.Module):
    def __init__(self, layers=CACHE.layers, has_peers=False):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS + 14, 16), nn.Embedding(LENGTH, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 32) for _ in range(layers))
        self.has_peers = has_peers

    @property
    def module(self):
        return self

    def hidden_states(self, batch, attention, _images=None):
        x = self.words(batch.tokens) + self.places(batch.positions)
        for index, layer in enumerate(self.layers):
            operands = layer(x).view(-1, 4, 8).split([2, 1, 1], 1)
            mixed = attention(Layer(index, 0.3), *operands).flatten(1)
            if self.has_peers:
                mixed = mixed / 2
                dist.all_reduce(mixed)
            x += mixed
        return x

    def logits(self, hidden_states):
        """The engines pad the vocabulary too."""
        return F.linear(hidden_states / 4, self.words.weight)[..., :WORDS]


def plain_attention(layer, *operands):
    operands = (x.transpose(0, 1) for x in operands)
    options = {"is_causal": True, "scale": layer.scale, "enable_gqa": True}
    return F.scaled_dot_product_attention(*operands, **options).transpose(0, 1)


def logits_on_cpu(model, tokens):
    batch = types.SimpleNamespace(
        tokens=torch.as_tensor(tokens), positions=torch.arange(len(tokens))
    )
    return model.logits(model.hidden_states(batch, plain_attention))


def generator_of(model, pages=17, tokens=8, sequences=4):
    cache = dataclasses.replace(CACHE, layers=len(model.layers))
    setup = Setup(cache, pages, Limits(tokens, sequences, LENGTH))
    return Generator(model.to("tpu"), setup, Sampler(2, True, False))


def decode(runner, count):
    """Each step takes the last one's token from the device, and none is read until the end."""
    choices = [runner.sample(runner.forward([Chunk([3], 0, [1])], [0]), [Sampling()])]
    for position in range(1, count):
        choices.append(
            runner.sample(runner.forward([Chunk([~0], position, [1])], [0]), [Sampling()])
        )
    return choices


@pytest.fixture(scope="module")
def served():
    torch.manual_seed(0)
    on_cpu, model = Model().requires_grad_(False), Model()
    model.load_state_dict(on_cpu.state_dict())
    runner = generator_of(model)
    runner.warm_up(lambda _: None)
    return runner, on_cpu


def test_any_step_matches_the_cpu_and_needs_no_new_program(served):
    runner, model = served
    choose = random.Random(0)
    tokens = torch.randint(WORDS, (4, LENGTH))
    expected = torch.stack([logits_on_cpu(model, row) for row in tokens]).log_softmax(2)
    tables = (torch.randperm(16) + 1).view(4, 4).tolist()
    options = [{}, {"top_k": 5}, {"edits": [Edit([1], 2.0)]}, {"allowed": np.array([6], np.int32)}]
    done, memory = [0] * 4, set()
    for _ in range(150):
        members = choose.sample(range(4), choose.randint(1, 4))
        done = [start if start < LENGTH - 14 else 0 for start in done]
        counts = [choose.choice([1, 1, 1, 2, 5, 13]) for _ in members]
        chunks = [
            Chunk(tokens[i, done[i] : done[i] + count].tolist(), done[i], tables[i])
            for i, count in zip(members, counts, strict=True)
        ]
        samplings = [
            Sampling(
                choose.choice([0, 1]), logprobs=choose.random() < 0.5, **choose.choice(options)
            )
            for _ in members
        ]
        with torch.tpu.forbid_compiles():
            passes = runner.forward(chunks, [end - 1 for end in itertools.accumulate(counts)])
            choice = runner.sample(passes, samplings)
            chosen, logprobs = choice.chosen, choice.logprobs
            first = members[0]
            targets = tokens[first, done[first] + 1 : done[first] + 1 + counts[0]]
            scores = runner.score(passes, 0, targets.tolist())
        wanted = expected[first, done[first] + torch.arange(counts[0]), targets]
        assert_close(torch.from_numpy(scores.values[:, 0]), wanted)
        for place, (i, count) in enumerate(zip(members, counts, strict=True)):
            done[i] += count
            if samplings[place].temperature == 0 and not samplings[place].edits:
                candidates = [1, 2] if samplings[place].allowed is not None else range(WORDS)
                assert chosen[place] == max(candidates, key=expected[i, done[i] - 1].__getitem__)
            if logprobs is not None:
                wanted = expected[i, done[i] - 1, logprobs.tokens[place]]
                assert_close(torch.from_numpy(logprobs.values[place]), wanted)
        del passes, choice
        memory.add(torch.tpu.memory_allocated())
    assert len(memory) == 1


def test_a_step_reads_one_array(served):
    runner, _ = served
    for sampling, size in ((Sampling(), 4 * 8), (Sampling(1.0, 5, 0.5, logprobs=True), 2 * 7 * 4)):
        before = total("bytes_from_device")
        step = runner.forward([Chunk([3], 0, [1]), Chunk([4, 5], 0, [2])], [0, 2])
        assert len(runner.sample(step, [sampling] * 2).chosen) == 2
        assert total("bytes_from_device") - before == size


def test_steps_feed_each_other_on_the_device(served):
    runner, model = served
    choices = decode(runner, 9)
    # vLLM reads some on a thread of its own.
    tokens = [choices[0].chosen[0], *at_once(lambda choice: choice.chosen[0], choices[1:], 1)]
    assert tokens == logits_on_cpu(model, [3, *tokens[:-1]]).argmax(1).tolist()


@pytest.mark.parametrize(
    ("tokens", "layers", "programs", "launches"), [(1, 10, 3, 6), (96, 8, 3, 9)]
)
def test_layers_share_a_program_that_writes_the_cache_in_place(
    tmp_path, tokens, layers, programs, launches
):
    runner = generator_of(Model(layers), pages=1001, tokens=tokens, sequences=2)
    chunks = [Chunk([3] * min(tokens, 48), 0, [1, 2, 3])] * min(tokens, 2)
    _C.clear_caches()
    _C.set_dump_directory(str(tmp_path))
    try:
        before = total("launches")
        step = runner.forward(chunks, [0])
        torch.tpu.synchronize()
    finally:
        _C.set_dump_directory("")
    assert total("launches") - before == launches and step.sums.cpu().any()
    headers = [path.read_text().partition("\n")[0] for path in tmp_path.iterdir()]
    assert len(headers) == programs
    caches = [line.count("tensor<1001x16x16xf32> {tf.aliasing_output") for line in headers]
    assert sorted(caches) == ([1, 1, 2] if tokens == 1 else [0, 1, 1])


def _decode_on_a_rank(rank, store, weights):
    dist.init_process_group("tpu_dist", store=store, rank=rank, world_size=2)
    model = Model(10, has_peers=True)
    model.load_state_dict(weights)
    runner = generator_of(model, tokens=1, sequences=1)
    decode(runner, 2)[-1].tokens.cpu()
    dist.barrier()
    before = total("launches")
    dist.barrier()
    tokens = [choice.chosen[0] for choice in decode(runner, 8)]
    dist.barrier()
    return tokens, total("launches") - before


@pytest.mark.slow
def test_collectives_are_part_of_a_step_s_few_programs():
    model = Model(10).requires_grad_(False)
    for tokens, launches in on_threads(_decode_on_a_rank, 2, model.state_dict()):
        assert tokens == logits_on_cpu(model, [3, *tokens[:-1]]).argmax(1).tolist()
        # Of both ranks, with a few for the barriers.
        assert launches <= 2 * (8 * 7 + 3)


def test_a_runner_leaves_dynamic_shapes_on():
    assert decode(generator_of(Model()), 1)[0].chosen
    assert _settings.current().dynamic_shapes


def test_a_function_has_one_program_whatever_is_around_it(exact_sizes):
    halve = TracedFunction(lambda x: x / 2)
    # Large enough that a program would take over its buffer.
    kept = torch.ones(512, 512).to("tpu")
    assert halve(kept).cpu().unique().tolist() == [0.5]
    pending = kept + 1
    pending.cpu()
    with torch.tpu.forbid_compiles():
        pending = kept + 1
        assert halve(torch.ones(512, 512).to("tpu")).cpu().unique().tolist() == [0.5]
        halve(kept)
        assert halve(pending).cpu().unique().tolist() == [1]


def test_a_traced_function_refuses_a_write_that_it_would_miss():
    def function(x):
        y = x * 2
        part = y[:2]
        boundary()
        part += 1
        return y + 1

    with pytest.raises(NotImplementedError, match="two views"):
        TracedFunction(function)(torch.ones(4, device="tpu"))
