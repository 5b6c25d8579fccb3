"""Strides in eager and compiled code, `out=`, unwritten memory and printing."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from tests.ops import opinfo_calls
from tests.support import deterministic, fused_and_strict, on_both, total

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def image(*shape, device):
    return torch.randn(shape).to(device, memory_format=torch.channels_last)


def compiled_against_the_cpu(function, make_inputs, **options):
    torch._dynamo.reset()

    def program(device):
        variant = torch.compile(function, **options) if device.type == "tpu" else function
        return [variant(*inputs) for inputs in make_inputs(device)]

    got, want = on_both(program)
    assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


def add_through_flatten(y):
    y.flatten(1).add_(1)
    return y


def zero_a_copy(y):
    y.contiguous().zero_()
    return y


AFTER_A_CONVOLUTION = {
    "view": lambda y: y.permute(0, 2, 3, 1).view(-1, 4),
    "write to a copy": zero_a_copy,
    "flatten": lambda y: y.flatten(1),
    "write through flatten": add_through_flatten,
    "as_strided": lambda y: y.as_strided((5, 3), (7, 2)) * 1,
    "branch": lambda y: y + y.is_contiguous(),
}


@fused_and_strict
@pytest.mark.parametrize("then", AFTER_A_CONVOLUTION)
def test_a_compiled_convolution_stays_channels_last(then):
    def inputs(device):
        return [(image(2, 4, 6, 6, device=device), image(4, 4, 3, 3, device=device))]

    compiled_against_the_cpu(lambda x, w: AFTER_A_CONVOLUTION[then](F.conv2d(x, w)), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["write through flatten", "as_strided"])
def test_traced_strides_follow_sizes_that_vary(then):
    def inputs(device):
        weight = torch.randn(4, 4, 3, 3).to(device)
        return [(image(2, 4, size, size, device=device), weight) for size in (6, 7)]

    compiled_against_the_cpu(
        lambda x, w: AFTER_A_CONVOLUTION[then](F.conv2d(x, w)), inputs, dynamic=True
    )


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.logsigmoid(x),
        lambda x: F.adaptive_max_pool3d(x, 2),
        lambda x: torch.fft.fft(x, dim=1).real,
        lambda x: 2**x,
    ],
)
def test_a_compiled_write_goes_where_eagers_does(op):
    compiled_against_the_cpu(
        lambda x: add_through_flatten(op(x)), lambda device: [(image(2, 3, 4, 4, device=device),)]
    )


@torch.library.custom_op("test_layouts::in_columns", mutates_args=[])
def in_columns(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


in_columns.register_fake(lambda x: x.new_empty(x.shape))


def test_a_result_with_other_strides_than_its_trace_is_copied():
    function = torch.compile(lambda x: in_columns(x).as_strided((4,), (1,)) * 1)
    assert function(torch.arange(6.0).view(2, 3).to("tpu")).tolist() == [0, 1, 2, 3]


def test_an_expanded_input_does_not_change_a_results_order():
    def inputs(device):
        return [(torch.randn(3).to(device).expand(4, 3), torch.randn(3, 4).to(device).T)]

    compiled_against_the_cpu(lambda x, y: x + y, inputs)


def test_compiled_as_strided_reads_the_storage_around_its_input():
    compiled_against_the_cpu(
        lambda x: x.as_strided((4,), (1,)) * 2, lambda device: [(torch.randn(9).to(device)[::2],)]
    )


@fused_and_strict
def test_channels_last_survives_a_one_pixel_image():
    def program(device):
        pooled = image(2, 4, 1, 1, device=device)
        results = pooled * 2, pooled > 0, pooled.relu(), F.leaky_relu(pooled), pooled + pooled
        return [(x.stride(), F.interpolate(x.float(), size=3).stride()) for x in results]

    got, want = on_both(program)
    assert got == want


@fused_and_strict
def test_max_pool3d_of_one_channels_last_volume():
    got, want = on_both(
        lambda device: F.max_pool3d(torch.randn(4, 4, 4, 3).to(device).movedim(-1, 0), 2)
    )
    assert_close(got, want, check_stride=True)


def layout_of(sizes, strides):
    """The order of the dimensions that have a say, and the format that later ops will choose."""
    order = sorted((d for d, size in enumerate(sizes) if size > 1), key=lambda d: strides[d])
    return order, suggest_memory_format(torch.empty_strided(sizes, strides, device="meta"))


def is_an_accident_of_the_cpu(op, args):
    # It converts a real operand to complex first, which closes that operand's gaps.
    if op is torch.ops.aten.mul.Tensor and args[0].is_complex():
        return not args[1].is_complex() if isinstance(args[1], torch.Tensor) else False
    # Where it has no oneDNN or MKL kernel, these results are contiguous.
    if "convolution" in op.name():
        image = args[1 if "backward" in op.name() else 0]
        return image.dim() == 5 or image.shape[2:].numel() == 1
    return "_fft_" in op.name() and not torch.backends.mkl.is_available()


def traced_results(op, args, kwargs):
    def fake(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="tpu")

    kwargs = kwargs | ({"device": "tpu"} if "device" in kwargs else {})
    with FakeTensorMode():
        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        return opinfo_calls.tensors_in(op(*args, **kwargs))


def differing_layouts(infos, trace_every):
    compared, differences, seen = 0, [], set()
    for info in infos:
        for text, op, args, kwargs, on_cpu in opinfo_calls.calls_of(info, samples_per_op=3):
            if text in seen or all(len(sizes) < 2 for sizes, _ in on_cpu):
                continue
            seen.add(text)
            if not (results := opinfo_calls.on_device(op, args, kwargs)):
                continue
            compared += 1
            others = {} if is_an_accident_of_the_cpu(op, args) else {"the CPU": on_cpu}
            if compared % trace_every == 0 and torch.Tag.dynamic_output_shape not in op.tags:
                traced = traced_results(op, args, kwargs)
                others["a trace"] = [(x.shape, x.stride()) for x in traced]
            differences += [
                f"{text} gives {x.stride()}, and {name} {strides}"
                for name, layouts in others.items()
                for x, (sizes, strides) in zip(results, layouts, strict=False)
                if x.shape == sizes
                and x.numel() > 1
                and layout_of(sizes, x.stride()) != layout_of(sizes, strides)
            ]
    return compared, differences


@pytest.mark.slow
def test_results_lie_in_memory_as_on_the_cpu_and_in_a_trace():
    from torch.testing._internal.common_methods_invocations import op_db

    with warnings.catch_warnings(action="ignore"):
        compared, differences = differing_layouts(op_db, trace_every=5)
    assert not differences, "\n".join(differences)
    assert compared > 15000


@fused_and_strict
@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize(
    "name, args",
    [("linspace", (1, 6, 6)), ("logspace", (0, 5, 6, 2)), ("range", (1, 6)), ("arange", (6,))],
)
def test_a_sequence_is_written_into_a_block_of_its_size(name, args):
    def program(device):
        grid = torch.full((3, 4), -1.0, device=device)
        return getattr(torch, name)(*args, out=grid[:, :2]), grid

    assert_close(*on_both(program))


@fused_and_strict
def test_deterministic_mode_marks_unwritten_memory():
    def program(device):
        with deterministic():
            dtypes = (torch.float32, torch.bfloat16, torch.int32, torch.bool, torch.complex64)
            return [
                *(torch.empty(3, dtype=dtype, device=device) for dtype in dtypes),
                torch.ones(2, device=device).resize_(4),
                torch.ones(4, device=device).resize_(2).resize_(3),
                torch.empty_like(image(1, 2, 2, 2, device=device)),
                torch.empty_strided((2, 2), (4, 1), device=device),
                torch.arange(3.0).to(device),
            ]

    assert_close(*on_both(program), equal_nan=True)


def test_printing_a_huge_view():
    huge = torch.zeros(1, device="tpu").expand(10**6, 10**6)
    assert str(huge).replace(", device='tpu:0'", "") == str(torch.zeros(1).expand(huge.shape))


@pytest.mark.parametrize("shape", [(100_000,), (300, 2, 200), (5, 20_000)])
@pytest.mark.parametrize("edge", [0, 3])
def test_a_summary_fetches_only_what_it_shows(shape, edge, monkeypatch):
    monkeypatch.setattr(torch._tensor_str.PRINT_OPTS, "edgeitems", edge)
    x = torch.randn(shape)
    on_device = x.to("tpu")
    before = total("bytes_from_device")
    shown = str(on_device)
    assert total("bytes_from_device") - before < 1000
    assert shown.rpartition("]")[0] == str(x).rpartition("]")[0]
