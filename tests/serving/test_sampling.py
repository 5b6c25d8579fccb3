"""The sampler, against the same rules written with a sort on the CPU."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from torch_tpu._serving import sampling
from torch_tpu._serving.sampling import Edit, Sampling, Scores


def sampler(*settings):
    def sample(logits, rows):
        choice = sampling.Sampler(*settings)(Scores(logits, logits.argmax(1)), rows)
        return choice.chosen, choice.logprobs

    return sample


SAMPLER = sampler(3, True, False)


def probabilities(logits, temperature, top_k, top_p, min_p, renormalizes):
    whole, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    kept = whole * (torch.arange(len(whole)) < (top_k or len(whole))) * (whole >= min_p * whole[0])
    shares = kept / kept.sum() if renormalizes else whole
    kept *= shares.cumsum(0) - shares < top_p
    return torch.zeros_like(kept).scatter(0, order, kept / kept.sum())


@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize(
    "rule",
    [
        (1.0, 0, 1.0, 0.0),
        (0.6, 5, 1.0, 0.0),
        (1.5, 0, 0.7, 0.0),
        (1.0, 8, 0.6, 0.0),
        (1.0, 0, 0.9, 0.2),
    ],
)
def test_distribution(rule, renormalizes):
    logits, draws = torch.randn(40), 8192
    rows = [Sampling(*rule, seed=i % 64, position=i // 64) for i in range(draws)]
    tokens, _ = sampler(3, renormalizes, False)(logits.repeat(draws, 1).to("tpu"), rows)
    counts = np.bincount(tokens, minlength=40)
    expected = probabilities(logits, *rule, renormalizes).numpy() * draws
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_a_row_does_not_depend_on_its_batch():
    logits = torch.randn(8, 5000)
    rows = [Sampling(i % 3 * 0.7, top_k=i * 100, top_p=0.9, seed=i) for i in range(8)]
    together, _ = SAMPLER(logits.to("tpu"), rows)
    assert together == [SAMPLER(logits[i : i + 1].to("tpu"), [rows[i]])[0][0] for i in range(8)]
    assert together[::3] == logits[::3].argmax(1).tolist() != together[1::3]


@pytest.mark.parametrize("rule", [(1e-30,), (2.0, 1), (2.0, 0, 1e-9), (2.0, 0, 1.0, 1.0)])
def test_extremes_are_greedy(rule):
    logits = torch.randn(8, 5000)
    tokens, _ = SAMPLER(logits.to("tpu"), [Sampling(*rule, seed=i) for i in range(8)])
    assert tokens == logits.argmax(1).tolist()


def test_edits_masks_and_logprobs():
    logits = torch.randn(4, 5000)
    seen, best = torch.randint(5000, (6000,)), int(logits[1].argmax())
    allowed = torch.rand(5024) < 0.1
    bits = np.packbits(allowed.numpy(), bitorder="little").view(np.int32)
    penalties = [sampling.repetition_penalty(seen, 1.7), sampling.count_penalty(seen, 0.3, -0.2)]
    rows = [
        Sampling(edits=[Edit([7, 9], [1.0, -2.0]), *penalties], logprobs=True),
        Sampling(edits=[sampling.ban([best, best])]),
        Sampling(allowed=bits),
    ]
    edited, counts = logits[:3].clone(), seen.bincount(minlength=5000)
    edited[0, [7, 9]] += torch.tensor([1.0, -2.0])
    lowered = torch.where(edited[0] > 0, edited[0] / 1.7, edited[0] * 1.7) - 0.3 * counts + 0.2
    edited[0] = torch.where(counts > 0, lowered, edited[0])
    edited[1, best] = edited[2, ~allowed[:5000]] = -torch.inf

    for processed, source in ((False, logits[:3]), (True, edited)):
        tokens, logprobs = sampler(5000, True, processed)(logits.to("tpu"), rows)
        assert tokens == edited.argmax(1).tolist()
        expected = source.log_softmax(1)
        named, values = torch.from_numpy(logprobs.tokens).long(), torch.from_numpy(logprobs.values)
        assert_close(values, expected.gather(1, named))
        assert_close(values[:, 1:], expected.sort(descending=True).values)
        assert logprobs.ranks.tolist() == (source >= source.gather(1, named[:, :1])).sum(1).tolist()


def test_a_row_without_a_choice_harms_no_other():
    logits = torch.randn(3, 100)
    logits[0] = torch.nan
    rows = [Sampling(1.0, 5, 0.5), Sampling(1.0, edits=[sampling.ban(range(100))]), Sampling()]
    tokens, _ = SAMPLER(logits.to("tpu"), rows)
    assert all(0 <= token < 100 for token in tokens)
    assert tokens[2] == logits[2].argmax()


def test_edits_pass_over_tokens_that_the_model_lacks():
    logits = torch.randn(3, 100)
    best, second = logits[0].topk(2).indices.tolist()
    rows = [
        Sampling(edits=[sampling.ban([100, best, 2**40]), Edit([-1, 107], [99.0, 99.0])]),
        Sampling(edits=[sampling.ban([])]),
        Sampling(edits=[sampling.repetition_penalty([100], 2.0)]),
    ]
    assert SAMPLER(logits.to("tpu"), rows)[0] == [second, *logits[1:].argmax(1).tolist()]


def test_a_ban_gives_way_to_a_mask_that_allows_nothing_else():
    def row(allowed, *edits):
        return Sampling(edits=edits, allowed=sampling.packed(np.isin(range(128), allowed)))

    logits, stops = -torch.arange(100.0).repeat(3, 1), sampling.ban([7, 40])
    firm = sampling.ban([9], gives_way=False)
    rows = [row([7, 40, 120], stops), row([7, 41], stops), row([9, 40], firm, stops)]
    assert SAMPLER(logits.to("tpu"), rows)[0] == [7, 41, 40]


def test_numbers_beyond_float32():
    logits = torch.randn(3, 100)
    logits[1, 5] = 1
    rows = [
        Sampling(1.0, edits=[Edit([3], 1e300)], logprobs=True),
        Sampling(1.0, edits=[sampling.repetition_penalty([5], 1e-300)]),
        Sampling(1e300, edits=[sampling.ban(range(99))]),
    ]
    tokens, logprobs = sampler(3, True, True)(logits.to("tpu"), rows)
    assert tokens == [3, 5, 99]
    assert logprobs.values[:, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("tempered", [True, False])
def test_logprobs_with_and_without_the_temperature(tempered):
    logits, rows = torch.randn(3, 100), [Sampling(0.5, edits=[Edit([1], 2.0)], logprobs=True)] * 3
    _, logprobs = sampler(3, True, True, tempered)(logits.to("tpu"), rows)
    logits[:, 1] += 2
    expected = (logits / (0.5 if tempered else 1)).log_softmax(1).topk(3).values
    assert_close(torch.from_numpy(logprobs.values[:, 1:]), expected)
