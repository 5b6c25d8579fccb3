"""FlexAttention against the whole matrix of scores on the CPU."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from tests.for_tpu import compiling_for_tpu
from tests.support import compiles, moved, to_cpu, total

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
slow = pytest.mark.slow
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def forget_traces():
    torch._dynamo.reset()


def coordinates(*sizes):
    return torch.meshgrid(*map(torch.arange, sizes), indexing="ij")


def dense(q, k, v, score_mod, kept):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.size(3))
    scores = score_mod(scores, *coordinates(*scores.shape)).masked_fill(~kept, -math.inf)
    is_empty = ~kept.any(3, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    log_total = scores.logsumexp(3).masked_fill(is_empty[..., 0], -math.inf)
    return scores.softmax(3).masked_fill(is_empty, 0) @ v, log_total


def with_gradients(results, leaves):
    output, log_total = results
    loss = output.float().sin().sum() + log_total.nan_to_num(neginf=0).cos().sum()
    return [output, log_total, *torch.autograd.grad(loss, leaves)]


def causal(_):
    return lambda b, h, i, j: i >= j


def documents(ids):
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i + h)


def late_rows(_):
    return lambda b, h, i, j: (i >= 20) & ((i - j).abs() < 9)


def unchanged(*_):
    return lambda score, b, h, i, j: score


def learned(table, temperature):
    return lambda score, b, h, i, j: (score * temperature).tanh() + table[h, (i - j).abs()]


def capped(*_):
    return lambda score, b, h, i, j: 3 * (score / 3).tanh() - 0.5 ** (h + b + 4) * (i - j).abs()


# The masks' batch and heads, the batch and heads of the keys, the lengths, and the blocks' size.
CASES = {
    "documents": (documents, learned, (2, 4), (2, 2), (45, 45), 16),
    "causal": (causal, unchanged, (None, None), (2, 4), (48, 48), 16),
    "empty rows": (late_rows, unchanged, (None, None), (2, 1), (50, 37), (16, 8)),
    "shared keys": (documents, unchanged, (2, 4), (1, 2), (32, 32), 16),
    "one block": (causal, learned, (None, None), (2, 2), (5, 40), 128),
    "long blocks": (causal, unchanged, (None, None), (2, 2), (600, 600), 512),
    "no mask": (None, learned, None, (2, 2), (3, 300), None),
}
# With the kernels that each gets on a TPU.
LONG_CASES = {
    "long documents": ((documents, capped, (2, 4), (2, 2), (700, 700), 128), 2),
    "long window": ((late_rows, unchanged, (None, None), (2, 1), (1100, 1030), (256, 128)), 2),
    "long and unmasked": ((None, capped, None, (2, 4), (130, 260), None), 2),
    "long and learned": ((causal, learned, (None, None), (2, 2), (128, 128), 128), 0),
}


def check(name, attend, dtype=torch.float32, **close):
    make_mask, make_mod, mask_sizes, key_sizes, (queries, keys), block = (
        CASES.get(name) or LONG_CASES[name][0]
    )
    ids = torch.randint(4, (2, max(queries, keys))).sort().values
    q = torch.randn(2, queries, 4, 8).transpose(1, 2)
    k, v = (torch.randn(*key_sizes, keys, width) for width in (8, 6))
    inputs = [x.to(dtype) for x in (q, k, v)]
    inputs += [torch.randn(4, 600), torch.tensor(0.7)] if make_mod is learned else []
    here = [x.float().requires_grad_() for x in moved(inputs, "cpu")]
    at = coordinates(2, 4, queries, keys)
    kept = make_mask(ids)(*at) if make_mask else at[0] >= 0
    want = with_gradients(dense(*here[:3], make_mod(*here[3:]), kept), here)

    there = [x.requires_grad_() for x in moved(inputs, "tpu")]
    mask = make_mask and flex.create_block_mask(
        make_mask(ids.to("tpu")), *mask_sizes, queries, keys, "tpu", block
    )
    score_mod, asked = make_mod(*there[3:]), flex.AuxRequest(lse=True)

    def step():
        output, aux = attend(*there[:3], score_mod, mask, enable_gqa=True, return_aux=asked)
        assert output.transpose(1, 2).is_contiguous() and output.dtype == dtype
        return with_gradients((output, aux.lse), there)

    assert_close([x.float() for x in to_cpu(step())], want, **(close or CLOSE))
    return step


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in CASES])
def test_eager(name):
    check(name, flex.flex_attention)


@pytest.mark.parametrize("name", ["documents", pytest.param("no mask", marks=slow)])
def test_compiled_it_reads_nothing_and_stops_compiling(name):
    step = check(name, torch.compile(flex.flex_attention, fullgraph=True))
    held = [step(), compiles()]
    before = total("compiles"), total("launches")
    held.append(step())
    assert total("compiles") == before[0] and total("launches") <= before[1] + 3
    assert not any("flex" in name for name in torch.tpu.metrics()["capture_refusals"])


@slow
@pytest.mark.parametrize("name", LONG_CASES)
def test_the_kernels_for_a_tpu(name, generations):
    """They are lowered for Mosaic, and run here in Pallas's interpreter."""
    attend = torch.compile(flex.flex_attention) if "documents" in name else flex.flex_attention
    with compiling_for_tpu(*generations) as texts:
        check(name, attend)
    kernels = sum(any(x in text for text in texts) for x in ("flash_forward", "flash_by_query"))
    assert kernels == LONG_CASES[name][1]


@slow
def test_each_mode(mode):
    check("empty rows", flex.flex_attention)


@slow
def test_bfloat16():
    check("documents", flex.flex_attention, torch.bfloat16, rtol=0.05, atol=0.15)


@slow
def test_autocast():
    x = torch.randn(1, 2, 20, 8, requires_grad=True)
    there = x.detach().to("tpu").requires_grad_()
    with torch.autocast("tpu"):
        output = flex.flex_attention(there, there, there)
        output.sum().backward()
    want = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    want.sum().backward()
    assert output.dtype == torch.bfloat16
    assert_close(to_cpu([output.float(), there.grad]), [want, x.grad], rtol=0.05, atol=0.05)


@slow
def test_only_the_listed_blocks_are_visited_and_a_full_one_ignores_the_function():
    def listing(*columns):
        return torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[columns]], dtype=torch.int32)

    lists = moved([*listing([0, 99, 99], [2, 99, 99]), *listing([1, 0, 0], [0, 0, 0])], "tpu")
    mask = flex.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=4, mask_mod=lambda b, h, i, j: j % 2 == 0, compute_q_blocks=False
    )
    q, k, v = torch.randn(1, 1, 8, 4), torch.randn(1, 1, 12, 4), torch.randn(1, 1, 12, 4)
    kept = torch.zeros(1, 1, 8, 12, dtype=torch.bool)
    kept[..., :4, [0, 2, 4, 5, 6, 7]] = kept[..., 4:, [0, 1, 2, 3, 8, 10]] = True
    got = flex.flex_attention(*moved([q, k, v], "tpu"), block_mask=mask)
    assert_close(got.cpu(), dense(q, k, v, unchanged(), kept)[0], **CLOSE)


def test_a_mask_of_another_size_raises():
    x = torch.ones(1, 1, 8, 4, device="tpu")
    mask = flex.BlockMask.from_kv_blocks(
        x.new_ones(1, 1, 1).int(), x.new_zeros(1, 1, 1, 1).int(), compute_q_blocks=False
    )
    with pytest.raises(ValueError, match="block_mask was created for"):
        flex.flex_attention(x, x, x, block_mask=mask)


@slow
def test_a_bad_index_in_a_function_raises():
    x, short = torch.ones(1, 1, 8, 4, device="tpu"), torch.ones(7, device="tpu")
    with pytest.raises(IndexError, match="index 7"):
        flex.flex_attention(x, x, x, lambda score, b, h, i, j: score + short[j]).cpu()
