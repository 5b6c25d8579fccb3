"""nn.RNN, nn.GRU and nn.LSTM are loops on the device, forward and backward."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.support import compiles, dumped_programs, on_both, poisoned_padding, to_cpu, total

KINDS = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
each_kind = pytest.mark.parametrize("kind", KINDS)


def first_state(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
    return [torch.randn(count, batch, width) for width in widths]


def train_step(layer, x, lengths=None, state=()):
    """The results, and the gradients of the input, the first state and the weights."""
    like = layer.weight_ih_l0
    x, *state = leaves = [t.to(like, copy=True).requires_grad_() for t in (x, *state)]
    if lengths:
        x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    output, last = layer(x, tuple(state) if len(state) == 2 else state[0] if state else None)
    if lengths:
        output, _ = rnn.pad_packed_sequence(output, layer.batch_first, padding_value=0.5)
    results = tree_leaves([output, last])
    loss = sum(result.sin().sum() for result in results)
    return to_cpu([results, torch.autograd.grad(loss, [*leaves, *layer.parameters()])])


def with_copy_on_tpu(layer):
    return copy.deepcopy(layer).to("tpu"), layer


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 30))]
)
def test_drawn_layers_on_drawn_sequences(seed):
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    kind = list(KINDS.values())[seed % len(KINDS)]
    layers = with_copy_on_tpu(kind(3, draw.randint(3, 6), draw.randint(1, 2), **options))
    is_packed, has_state = seed % 2, draw.random() < 0.7
    with poisoned_padding():
        for _ in range(2 if seed < 5 else 4):
            length, batch = draw.randint(1, 12), draw.randint(1, 6)
            x = torch.randn((batch, length, 3) if options["batch_first"] else (length, batch, 3))
            lengths = [draw.randint(1, length) for _ in range(batch * is_packed)]
            state = first_state(layers[1], batch) if has_state else ()
            assert_close(*(train_step(layer, x, lengths, state) for layer in layers), **CLOSE)


@pytest.mark.parametrize("is_packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_new_lengths_and_batches_compile_nothing(is_packed):
    layers = with_copy_on_tpu(nn.LSTM(3, 4, bidirectional=is_packed))
    draw, counts = random.Random(0), []
    for length in draw.sample(range(17, 31), 12):
        batch = draw.choice([6, 7])
        # The number of packed rows stays under one bound too.
        lengths = [length, *(draw.randint(7, 8) for _ in range(batch - 1))] * is_packed
        x = torch.randn(length, batch, 3)
        assert_close(*(train_step(layer, x, lengths) for layer in layers), **CLOSE)
        counts.append(compiles())
    assert counts[-1] == counts[5]


@pytest.mark.usefixtures("exact_sizes")
def test_programs_do_not_grow_with_the_length():
    layer = nn.GRU(3, 4).to("tpu")

    def lines(length):
        with dumped_programs() as texts:
            train_step(layer, torch.randn(length, 2, 3))
        assert sum(text.count("stablehlo.while") for text in texts) == 2
        assert not any("stablehlo.gather" in text for text in texts)
        return sorted(len(text.splitlines()) for text in texts)

    # A larger product may take another form.
    assert lines(70) == pytest.approx(lines(7), rel=0.1)


def test_packed_sequences_are_not_read_back():
    layer, x = nn.RNN(3, 4).to("tpu"), torch.randn(4, 3, 3).to("tpu")
    before = total("bytes_from_device")
    rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, [4, 2, 1]))[0])[0].sum().backward()
    # Only the results of the indices' checks come back.
    assert total("bytes_from_device") - before < 64


def test_one_sequence_without_a_batch_or_gradients():
    @torch.inference_mode()
    def program(device):
        return nn.LSTM(3, 4).to(device)(torch.randn(5, 3).to(device))

    assert_close(*on_both(program))


@pytest.mark.slow
def test_dropout_falls_between_the_layers_in_training():
    ours, theirs = with_copy_on_tpu(nn.GRU(3, 4, 2, dropout=1.0))
    x = torch.randn(5, 2, 3)
    assert_close(train_step(ours, x), train_step(theirs, x), **CLOSE)
    ours.dropout = 0.5
    (first, state), (second, same) = to_cpu([ours(x.to("tpu")) for _ in range(2)])
    assert not torch.equal(first, second) and torch.equal(state[0], same[0]) and first.all()
    assert_close(train_step(ours.eval(), x), train_step(theirs.eval(), x), **CLOSE)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.usefixtures("users_options")
def test_other_dtypes(kind, dtype):
    ours, theirs = with_copy_on_tpu(KINDS[kind](3, 4, bidirectional=True).to(dtype))
    x, lengths = torch.randn(6, 3, 3).to(dtype), [6, 2, 4] if kind in ("lstm", "gru") else None
    got, want = (tree_leaves(train_step(layer, x, lengths)) for layer in (ours, theirs.double()))
    for one, exact in zip(got, want, strict=True):
        assert one.dtype == dtype
        assert (one - exact).abs().max() <= 8 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("kind", ["lstm", pytest.param("tanh", marks=pytest.mark.slow)])
def test_autocast_gives_narrow_results_and_wide_gradients(kind):
    ours, theirs = with_copy_on_tpu(KINDS[kind](3, 4))
    x = torch.randn(5, 2, 3)
    with torch.autocast("tpu"):
        results, gradients = train_step(ours, x)
    assert {result.dtype for result in results} == {torch.bfloat16}
    got = [[result.float() for result in results], gradients]
    assert_close(got, train_step(theirs, x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    "kind", ["gru", *(pytest.param(k, marks=pytest.mark.slow) for k in KINDS if k != "gru")]
)
def test_second_derivatives(kind):
    def program(device):
        layer = KINDS[kind](2, 3, bidirectional=kind != "gru").to(device)
        x = torch.randn(3, 2, 2).to(device).requires_grad_()
        # The second call starts from a state that depends on the weights.
        packed, _ = layer(rnn.pack_padded_sequence(x, [2, 1]), layer(x[:2])[1])
        inputs = [x, *layer.parameters()]
        first = torch.autograd.grad(packed.data.square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_close(*on_both(program), **CLOSE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms():
    def program(device):
        layer, x = nn.RNN(2, 3).to(device), torch.randn(3, 2, 2).to(device)

        def run(x):
            return layer(x)[0]

        with torch.autograd.forward_ad.dual_level():
            dual = run(torch.autograd.forward_ad.make_dual(x, x))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        output = run(leaf := x.clone().requires_grad_())
        pull = torch.vmap(lambda grad: torch.autograd.grad(output, leaf, grad))
        return (
            tangent,
            pull(torch.randn(2, *output.shape).to(device)),
            torch.func.jacrev(run)(x),
            torch.autograd.functional.jacobian(run, x, vectorize=True),
        )

    assert_close(*on_both(program), **CLOSE)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("is_traced", [False, True])
def test_compiled(kind, is_traced):
    torch.compiler.reset()
    ours, theirs = with_copy_on_tpu(KINDS[kind](3, 4, batch_first=True))
    ours.forward = torch.compile(
        lambda *given: type(ours).forward(ours, *given), fullgraph=is_traced
    )
    with torch._dynamo.config.patch(allow_rnn=is_traced), dumped_programs() as texts:
        for length in (5, 7):
            x = torch.randn(2, length, 3)
            assert_close(train_step(ours, x), train_step(theirs, x), **CLOSE)
    assert sum(text.count("stablehlo.while") for text in texts) == 4


@pytest.mark.slow
def test_exported():
    text = torch.tpu.export_stablehlo(nn.LSTM(3, 4, 2).eval(), (torch.randn(9, 2, 3),)).text
    assert text.count("stablehlo.while") == 2


def test_bad_arguments_raise_as_on_the_cpu():
    def errors(device):
        layer, x = nn.GRU(3, 4).to(device), torch.randn(5, 2, 3).to(device)
        weights, state = layer._flat_weights, x.new_zeros(1, 2, 4)
        for call in (
            lambda: layer(x[:0]),
            lambda: torch.gru(x, state, weights[:3], True, 1, 0.0, False, False, False),
            lambda: torch.gru(x, state, weights, True, 2, 0.0, False, False, False),
            lambda: rnn.pack_padded_sequence(x, [2, 3]),
            lambda: rnn.pack_padded_sequence(x, [2, 0]),
            lambda: rnn.pack_padded_sequence(x.requires_grad_(), [2]),
        ):
            with pytest.raises(RuntimeError) as caught:
                call()
            yield str(caught.value)

    assert list(errors("tpu")) == list(errors("cpu"))
