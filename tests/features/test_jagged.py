"""Nested tensors of the jagged layout."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import compiles, moved, on_both, to_cpu

slow = pytest.mark.slow


def jagged(values, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def attention(q, k, v, query_lengths, key_lengths, **options):
    keys = jagged(k, key_lengths)
    values = torch.nested.nested_tensor_from_jagged(v, keys.offsets())
    if query_lengths is key_lengths:
        queries = torch.nested.nested_tensor_from_jagged(q, keys.offsets())
    else:
        queries = jagged(q, query_lengths)
    heads_first = [x.transpose(1, 2) for x in (queries, keys, values)]
    output = F.scaled_dot_product_attention(*heads_first, **options)
    return (output.transpose(1, 2) + queries).values() - q


def one_by_one(q, k, v, query_lengths, key_lengths, **options):
    parts = zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
    heads_first = ([x.transpose(0, 1) for x in part] for part in parts)
    return torch.cat(
        [F.scaled_dot_product_attention(*x, **options).transpose(0, 1) for x in heads_first]
    )


@pytest.mark.parametrize(
    "is_causal, key_lengths",
    [(True, None), *(pytest.param(x, [4, 2, 1, 3], marks=slow) for x in (False, True))],
)
def test_attention(is_causal, key_lengths):
    lengths = [2, 0, 5, 1]
    key_lengths = key_lengths or lengths
    inputs = [torch.randn(8, 4, 3), *(torch.randn(sum(key_lengths), 2, 3) for _ in range(2))]

    def run(attend, device):
        leaves = [x.requires_grad_() for x in moved(inputs, device)]
        output = attend(*leaves, lengths, key_lengths, is_causal=is_causal, enable_gqa=True)
        return to_cpu([output, torch.autograd.grad(output.sin().sum(), leaves)])

    assert_close(run(attention, "tpu"), run(one_by_one, "cpu"))


OPS = {
    "pad": lambda x: x.to_padded_tensor(-2.0, (3, 6, 4)),
    "softmax": lambda x: x.softmax(1).values(),
    "layer_norm": lambda x: F.layer_norm(x, [4]).values(),
    "reduce": lambda x: torch.stack([x.amax(1), x.amin(1)]),
    "linear": lambda x: F.gelu(F.linear(x, torch.randn(2, 4).to(x.device))).values(),
    "matmul": lambda x: x.transpose(1, 2) @ x,
    "broadcast": lambda x: (x * torch.randn(3, 1, 4).to(x.device)).values(),
    "unbind": lambda x: x.unbind()[1],
    "one head": lambda x: F.scaled_dot_product_attention(
        *[x.unsqueeze(2).transpose(1, 2)] * 3
    ).values(),
}


@slow
@pytest.mark.parametrize("name", OPS)
def test_ops_and_their_gradients(name):
    def program(device):
        values = torch.randn(8, 4).to(device).requires_grad_()
        output = OPS[name](jagged(values, [2, 5, 1]))
        return output, torch.autograd.grad(output.sin().sum(), values)

    assert_close(*on_both(program))


@slow
def test_ops_with_no_gradient():
    def program(device):
        x = jagged(torch.randint(-9, 9, (8, 2)).to(device), [2, 5, 1])
        cut = x.to_padded_tensor(0.0, (3, 2, 2))
        return x.amin(1), x.amax(1), x.argmax(1), x.sum(1), x.float().mean(1), cut

    assert_close(*on_both(program))


@slow
def test_new_totals_stop_compiling():
    for step, lengths in enumerate(torch.randint(17, 31, (16, 3)).tolist()):
        if step == 10:
            warm = compiles()
        x = torch.randn(sum(lengths), 2, 4).to("tpu").requires_grad_()
        attention(x, x, x, lengths, lengths).square().sum().backward()
        torch.tpu.synchronize()
    assert compiles() == warm


def test_offsets_past_the_values_raise():
    with pytest.raises(RuntimeError, match="9"):
        jagged(torch.ones(4, 2, device="tpu"), [2, 7]).to_padded_tensor(0.0).cpu()
