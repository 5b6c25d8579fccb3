"""The serving core with no engine, on a small model that also runs on the CPU."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import total
from torch_tpu import _C, _settings
from torch_tpu._serving.attention import CacheShape, Chunk
from torch_tpu._serving.fixed import fixed
from torch_tpu._serving.runner import Limits, Runner
from torch_tpu._serving.sampling import Edit, Sampler, Sampling
from torch_tpu._serving.tracing import TracedFunction, boundary

WORDS, LENGTH = 50, 64
CACHE = CacheShape(layers=3, page_size=16, heads=1, features=8, dtype=torch.float32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS + 14, 16), nn.Embedding(LENGTH, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 32) for _ in range(CACHE.layers))

    @property
    def module(self):
        return self

    def hidden_states(self, tokens, positions, attention):
        x = self.words(tokens) + self.places(positions)
        for index, layer in enumerate(self.layers):
            operands = layer(x).view(-1, 4, 8).split([2, 1, 1], 1)
            x += attention(index, *operands, scale=0.3).flatten(1)
        return x

    def logits(self, hidden_states):
        """The engines pad the vocabulary too."""
        return F.linear(hidden_states / 4, self.words.weight)[..., :WORDS]


def plain_attention(_, *operands, scale):
    operands = (x.transpose(0, 1) for x in operands)
    mixed = F.scaled_dot_product_attention(*operands, is_causal=True, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1)


@pytest.fixture(scope="module")
def served():
    torch.manual_seed(0)
    on_cpu, model = Model().requires_grad_(False), Model()
    model.load_state_dict(on_cpu.state_dict())
    runner = Runner(model.to("tpu"), CACHE, 17, Limits(8, 4, LENGTH), Sampler(2, True, False))
    runner.warm_up(lambda _: None)
    return runner, on_cpu


def test_any_step_matches_the_cpu_and_needs_no_new_program(served):
    runner, model = served
    choose = random.Random(0)
    tokens = torch.randint(WORDS, (4, LENGTH))
    states = [model.hidden_states(row, torch.arange(LENGTH), plain_attention) for row in tokens]
    expected = model.logits(torch.stack(states)).log_softmax(2)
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
            passes = runner.forward(chunks)
            rows = [end - 1 for end in itertools.accumulate(counts)]
            chosen, logprobs = runner.sample(passes, rows, samplings)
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
        del passes
        memory.add(torch.tpu.memory_allocated())
    assert len(memory) == 1


def test_a_step_reads_one_array(served):
    runner, _ = served
    for sampling, size in ((Sampling(), 8), (Sampling(1.0, 5, 0.5, logprobs=True), 7 * 4)):
        before = total("bytes_from_device")
        passes = runner.forward([Chunk([3], 0, [1]), Chunk([4, 5], 0, [2])])
        runner.sample(passes, [0, 2], [sampling] * 2)
        assert total("bytes_from_device") - before == 2 * size


def test_layers_share_a_program_that_writes_the_cache_in_place(tmp_path):
    model = Model()
    model.layers.extend(nn.Linear(16, 32) for _ in range(5))
    cache = dataclasses.replace(CACHE, layers=8)
    runner = Runner(model.to("tpu"), cache, 1001, Limits(1, 1, LENGTH), Sampler(2, True, False))
    _C.clear_caches()
    _C.set_dump_directory(str(tmp_path))
    try:
        runner.forward([Chunk([3], 0, [1])])
    finally:
        _C.set_dump_directory("")
    headers = [path.read_text().partition("\n")[0] for path in tmp_path.iterdir()]
    assert len(headers) == 3
    assert sum("tensor<1001x16x16xf32> {tf.aliasing_output" in line for line in headers) == 2


def test_a_runner_leaves_dynamic_shapes_on():
    runner = Runner(Model().to("tpu"), CACHE, 17, Limits(8, 4, LENGTH), Sampler(2, True, False))
    runner.sample(runner.forward([Chunk([3], 0, [1])]), [0], [Sampling()])
    assert _settings.current().dynamic_shapes


@pytest.mark.parametrize("kind", [fixed, TracedFunction])
def test_a_function_has_one_program_whatever_is_around_it(kind, exact_sizes):
    halve = kind(lambda x: x / 2)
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
