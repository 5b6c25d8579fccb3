"""Storage, strides and copies against the CPU."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex32, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    torch.float8_e8m0fnu,
]


def random_view(rng, x):
    dim, other = (rng.randrange(max(x.dim(), 1)) for _ in range(2))
    size = x.size(dim) if x.dim() else 1
    start = rng.randrange(max(size, 1))
    span = rng.randint(1, max(size - start, 1))
    order, step = rng.sample(range(x.dim()), x.dim()), rng.randint(1, 3)
    sizes, strides = ([rng.randint(low, 3) for _ in range(2)] for low in (1, 0))
    return rng.choice(
        [
            lambda t: t.narrow(dim, start, span),
            lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
            lambda t: t.select(dim, start),
            lambda t: t.permute(order),
            lambda t: t.unsqueeze(dim),
            lambda t: t.view(-1),
            lambda t: t.view(step, -1),
            lambda t: t.diagonal(step - 2, dim, other),
            lambda t: t.unfold(dim, span, step),
            lambda t: t.expand(2, *t.shape),
            lambda t: t.as_strided(sizes, strides, start),
            lambda t: t.view(torch.int16),
            lambda t: t.view(torch.int64),
            lambda t: t.clone(),
            lambda t: t.contiguous(),
            lambda t: t + 1,
        ]
    )


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return places.as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


def random_write(rng, x):
    number, fresh = rng.randint(-9, 9), torch.randint(-99, 99, x.shape)
    return rng.choice(
        [
            lambda t: t.fill_(number),
            lambda t: t.add_(number),
            lambda t: t.copy_(fresh),
            lambda t: t.copy_(fresh.to(t.device)),
            lambda t: t.copy_(t.flip(list(range(t.dim())))),
            lambda t: t.masked_fill_(fresh.to(t.device) > 0, number),
            lambda t: torch.neg(t.clone(), out=t),
        ]
    )


def run_random_program(seed):
    rng = random.Random(seed)
    shape = [rng.randint(2, 6) for _ in range(rng.randint(1, 3))]
    base = torch.randint(-99, 99, shape, dtype=torch.int32)
    pairs = [(base.to("tpu"), base)]
    for _ in range(30):
        got, want = rng.choice(pairs[-4:] + pairs[:1])
        action = rng.random()
        if action < 0.5:
            view = random_view(rng, want)
            try:
                expected = view(want)
            except (RuntimeError, IndexError):
                continue
            pairs.append((view(got), expected))
            if expected.numel() > 0:
                assert pairs[-1][0].storage_offset() == expected.storage_offset()
                assert pairs[-1][0].is_contiguous() == expected.is_contiguous()
        elif action < 0.85 and not overlaps_itself(want):
            write = random_write(rng, want)
            write(got), write(want)
        else:
            assert_close(got.cpu(), want)
    for got, want in pairs:
        assert_close(got.cpu(), want)


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_programs_of_views_and_writes(mode, seeds):
    for seed in seeds:
        try:
            run_random_program(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_stored_viewed_and_copied(dtype):
    def program(device):
        torch.manual_seed(0)
        # No NaNs, whose payloads XLA need not keep.
        raw = torch.randint(2 if dtype == torch.bool else 100, (4, 6 * dtype.itemsize))
        x = raw.to(torch.uint8).view(dtype).to(device)
        x[1].copy_(x[3])
        x[:, 4].copy_(x[:, 0].clone())
        return x.T[1::2].contiguous().cpu().view(torch.uint8), x.view(torch.uint8).cpu()

    assert_close(program("tpu"), program("cpu"))


def test_rows_of_a_large_bfloat16_table(mode):
    want = torch.randn(300, 256).bfloat16()
    got = want.to("tpu")
    for table in (got, want):
        for i in (3, 7, 299):
            table[i] = table[i - 1] * 2
        table[:, 5].neg_()
        table.add_(1)
        table[0].zero_()
    assert_close(got.cpu(), want, rtol=0, atol=0)


def test_conjugate_and_negative_views():
    def program(device):
        x = torch.tensor([1 + 2j, 3 - 4j], device=device)
        x.conj()[0] = 5 + 6j
        x.conj().imag[1] = 7
        return x.cpu(), x.conj().cpu().resolve_conj(), torch.view_as_real(x).cpu()

    assert_close(program("tpu"), program("cpu"))


def test_an_upload_is_a_copy():
    host = torch.ones(1 << 20)
    moved = host.to("tpu", non_blocking=True)
    host.zero_()
    assert moved.min().item() == 1


def test_a_clone_outlives_writes_to_its_source(mode):
    x = torch.ones(1 << 19, device="tpu")
    clone = x.clone()
    x.add_(1)
    torch.tpu.synchronize()
    x.add_(1)
    assert (clone[0].item(), x[0].item()) == (1, 3)


def test_a_storage_can_be_freed_and_regrown():
    x = torch.arange(6.0, device="tpu")
    tail = x[4:]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        tail.sum()
    x.untyped_storage().resize_(24)
    x.fill_(2)
    assert tail.tolist() == [2, 2]


def test_tensors_are_plain_and_print():
    x = torch.tensor([[1.5, -2.0]], device="tpu", requires_grad=True)
    assert type(x) is torch.Tensor
    assert x.is_tpu
    assert repr(x) == "tensor([[ 1.5000, -2.0000]], device='tpu:0', requires_grad=True)"
    assert f"{x.sum():.1f}" == "-0.5"
    assert "..." in repr(torch.arange(5000, device="tpu"))


def test_writes_to_runs_of_a_flat_storage_do_not_reshape_it(program_of):
    """As DDP's to its buckets."""
    bucket, part = torch.zeros(96).to("tpu"), torch.ones(2, 8).to("tpu")

    def fill():
        bucket[16:32].view(2, 8).copy_(part)
        bucket[32:48].view(4, 4).copy_(part.view(4, 4))
        return bucket

    text = program_of(fill)
    assert "tensor<12x8x" not in text and "tensor<24x4x" not in text
    assert bucket.tolist() == [0] * 16 + [1] * 32 + [0] * 48


def test_in_place_update_of_a_transposed_tensor(device):
    """addcdiv_ and addcmul_ on a transposed tensor update it and keep its strides.

    pytorch/pytorch#118115
    """
    weight = torch.arange(8.0).reshape(4, 2).T.to(device)
    top = torch.tensor([[2.0, 4, 6, 8], [10, 12, 14, 16]], device=device)
    twos = torch.full_like(weight, 2.0)
    weight.addcdiv_(top, twos, value=-1)
    assert weight.tolist() == [[-1, 0, 1, 2], [-4, -3, -2, -1]]
    weight.addcmul_(top, twos, value=0.25)
    assert weight.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert weight.stride() == twos.stride() == (1, 2)


def test_as_strided_addresses_the_storage(device):
    """as_strided on a slice starts at the slice's offset and can reach the whole base.

    pytorch/xla#7859
    """
    base = torch.arange(12, device=device) * 10
    tail = base[7:]
    torch.tpu.synchronize()
    assert tail.storage_offset() == 7
    assert tail.as_strided((2, 2), (2, 1)).tolist() == [[70, 80], [90, 100]]
    assert tail.as_strided((3,), (4,), 1).tolist() == [10, 50, 90]
    tail.as_strided((3,), (4,), 1).neg_()
    assert base[:6].tolist() == [0, -10, 20, 30, 40, -50]
    assert tail.tolist() == [70, 80, -90, 100, 110]


def test_view_as_another_dtype(device):
    """view(dtype) reinterprets the bits of a computed value and writes through.

    pytorch/pytorch#151272
    """
    bits = torch.tensor([0x3F7F, 0x3FFF], dtype=torch.int16, device=device) + 1
    assert bits.view(torch.bfloat16).tolist() == [1.0, 2.0]
    floats = torch.tensor([1.5, -3.0, 0.25], device=device)
    floats[1:].view(torch.int32).bitwise_xor_(-(2**31))
    assert floats.tolist() == [1.5, 3.0, -0.25]
    assert floats.view(torch.uint8)[:4].tolist() == [0, 0, 0xC0, 0x3F]


def test_expanded_and_overlapping_targets(device):
    """An expanded view follows its base; copy_ into it or onto an overlap is refused.

    pytorch/pytorch#89301
    """
    row = torch.tensor([1.0, 2.0, 3.0], device=device)
    grid = row.expand(2, 3)
    row.mul_(2)
    with pytest.raises(RuntimeError, match="single memory location"):
        grid.copy_(torch.ones(2, 3, device=device))
    with pytest.raises(RuntimeError, match="single memory location"):
        row[1:].copy_(row[:-1])
    assert grid.stride() == (0, 1)
    assert grid.tolist() == [[2, 4, 6], [2, 4, 6]]


def test_resize_then_copy(device):
    """resize_ makes room for a host copy and keeps the old prefix when it grows again.

    pytorch/xla#2881
    """
    buffer = torch.empty(0, device=device)
    buffer.resize_(2, 2).copy_(torch.tensor([[3.0, 1.0], [4.0, 5.0]]))
    assert buffer.tolist() == [[3, 1], [4, 5]]
    buffer.resize_(7)
    buffer[4:] = 9
    assert buffer.tolist() == [3, 1, 4, 5, 9, 9, 9]


def test_parameters_pointed_into_a_flat_buffer(device):
    """.data and set_ repoint a parameter at a differently shaped part of a flat buffer.

    pytorch/xla#3330
    """
    flat = torch.arange(10.0, device=device)
    first = torch.nn.Parameter(torch.zeros(1, device=device))
    second = torch.nn.Parameter(torch.zeros(1, device=device))
    first.data = flat[:6].view(3, 2)
    with torch.no_grad():
        second.set_(flat.untyped_storage(), 6, (2, 2), (1, 2))
        flat.add_(100)
        second[0].zero_()
    assert first.tolist() == [[100, 101], [102, 103], [104, 105]]
    assert second.tolist() == [[0, 0], [107, 109]]
    assert flat[6:].tolist() == [0, 107, 0, 109]


def test_tied_weights_survive_to(both):
    """An embedding tied to the output layer is still one parameter after .to().

    pytorch/xla#7042
    """

    def program(dev):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
        model[1].weight = model[0].weight
        model.to(dev)
        assert model[1].weight is model[0].weight
        assert len(list(model.parameters())) == 1
        model(torch.tensor([2, 2, 7], device=dev)).logsumexp(-1).sum().backward()
        return model[0].weight.grad

    assert_close(*both(program), rtol=1e-4, atol=1e-5)
