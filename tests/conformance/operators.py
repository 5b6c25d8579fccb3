"""The checks of `op_db`.

Each check records all its samples before it reads any, so that they compile as one program.
"""

import contextlib
import copy
import functools
import zlib

import torch
import torch.testing._utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from tests.support import poisoned_padding
from torch_tpu import _C

from .canonical import CANONICAL, UNINITIALIZED
from .case import SEED, Case, NothingToCheck, noting, some
from .compare import assert_matches, assert_same_types, tolerances
from .libtpu import compiling_for_tpu
from .transfer import copy_to, in_double, tensors_in, to_host

OTHER_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128),
]
# float32 forward takes every sample; the other suites take this many.
SAMPLES = 8
TPU_SAMPLES = 2
COMPILED_SAMPLES = 1
BOUNDED_SAMPLES = 3
# Arguments that have to be on the CPU whatever the device, by position.
HOST_ARGUMENTS = {"tensor_split": 1}

# OpInfos hide their use of the generator, which is how a random sample is recognised here.
torch.testing._utils.freeze_rng_state = contextlib.nullcontext
_UNUSED_GENERATOR = torch.Generator().manual_seed(SEED).get_state()


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _copy(op, arguments, device):
    position = HOST_ARGUMENTS.get(op.name)
    stay = tensors_in(arguments[0][position]) if position else ()
    return copy_to(arguments, device, stay)


def _mark_every_dimension(tensors):
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape if tensor.is_tpu else ()):
            torch.tpu.mark_dynamic(tensor, dim, max=size + 2 if tensor.dim() < 4 else None)


def _compare(op, dtype, samples, program, canonical=True):
    """`program(sample, args, kwargs, device)` runs on copies, which it may write to."""

    def run(sample, device, convert=lambda tree: tree):
        args, kwargs = convert(_copy(op, _arguments(sample), device))
        torch.default_generator.manual_seed(SEED)
        if _C.get_poison_padding():
            _mark_every_dimension(tensors_in((args, kwargs)))
        return program(sample, args, kwargs, device), tensors_in((args, kwargs))

    def read(sample, outcome):
        result, operands = to_host(outcome)
        if canonical and op.name in CANONICAL:
            args, kwargs = to_host(_arguments(sample))
            result = CANONICAL[op.name](result, *args, **kwargs)
        return result, operands

    def describe(number, sample):
        return lambda: f"[sample {number}: {sample.summary()[:400]}]"

    pending = []
    for number, sample in samples:
        try:
            want = run(sample, "cpu")
        except Exception:
            continue
        is_random = not torch.equal(torch.get_rng_state(), _UNUSED_GENERATOR)
        with noting(describe(number, sample)):
            pending.append((number, sample, run(sample, "tpu"), want, is_random))
    if not pending:
        raise NothingToCheck
    for number, sample, got, want, is_random in pending:
        with noting(describe(number, sample)):
            if is_random or op.name in UNINITIALIZED:
                assert_same_types(to_host(got), want)
                continue
            assert_matches(
                read(sample, got),
                read(sample, want),
                tolerances(op, dtype),
                lambda sample=sample: read(sample, run(sample, "cpu", in_double)),
            )


def _samples(op, dtype, count=SAMPLES, requires_grad=False):
    return some(op.sample_inputs("cpu", dtype, requires_grad=requires_grad), count)


def _call(op):
    def program(_sample, args, kwargs, device):
        result = op(*args, **kwargs)
        # A factory's sample may name no device, and `to` and `cpu` choose their own.
        if op.name not in ("to", "cpu") and tensors_in(args):
            places = {tensor.device.type for tensor in tensors_in(result)}
            assert places <= {device}, f"results are on {places}"
        return result

    return program


def forward(op, dtype, count=SAMPLES):
    _compare(op, dtype, _samples(op, dtype, count), _call(op))


def noncontiguous(op, dtype):
    samples = [(number, sample.noncontiguous()) for number, sample in _samples(op, dtype)]
    _compare(op, dtype, samples, _call(op))


def inplace(op, dtype):
    def program(_sample, args, kwargs, _device):
        result = op.inplace_variant(*args, **kwargs)
        assert result is args[0]
        return result

    samples = [pair for pair in _samples(op, dtype) if not pair[1].broadcasts_input]
    _compare(op, dtype, samples, program)


def out(op, dtype):
    def program(sample, args, kwargs, device):
        def destination(like):
            # An empty one has to be resized, and a strided one written through.
            if like.numel() % 2 == 1:
                return torch.empty(0, dtype=like.dtype, device=device)
            return torch.ones(*like.shape, 2, dtype=like.dtype).to(device)[..., 0]

        cpu_args, cpu_kwargs = _copy(op, (to_host(args), to_host(kwargs)), "cpu")
        outs = tree_map_only(torch.Tensor, destination, op(*cpu_args, **cpu_kwargs))
        outs = tuple(outs) if isinstance(outs, tuple) else outs
        op(*args, **kwargs, out=outs)
        return outs

    _compare(op, dtype, _samples(op, dtype), program)


def gradient(op, dtype, count=SAMPLES):
    def program(sample, args, kwargs, device):
        leaves = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        result = sample.output_process_fn_grad(op(*args, **kwargs))
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        source = torch.Generator().manual_seed(SEED)
        # Sixteenths, so that every precision gets the same numbers.
        seeds = [torch.randint(-16, 17, y.shape, generator=source) / 16 for y in outputs]
        seeds = [seed.to(y.dtype).to(y.device) for seed, y in zip(seeds, outputs, strict=True)]
        return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    _compare(op, dtype, _samples(op, dtype, count, requires_grad=True), program, canonical=False)


def errors(op, _dtype):
    def raised(sample, device):
        args, kwargs = _copy(op, _arguments(sample), device)
        try:
            to_host((op(*args, **kwargs), args))
            torch.tpu.synchronize()
        except Exception as error:
            return error
        return None

    expected = [(entry.sample_input, entry.error_type) for entry in op.error_inputs("cpu")]
    expected = [(sample, raised(sample, "cpu"), kind) for sample, kind in expected]
    expected = [(sample, want) for sample, want, kind in expected if isinstance(want, kind)]
    if not expected:
        raise NothingToCheck
    for sample, want in expected:
        got = raised(sample, "tpu")
        assert isinstance(got, type(want)), f"{got!r}, but the CPU raises {want!r}"


def for_tpu(op, dtype):
    """The lowerings for a TPU give the right values here, and libtpu compiles them."""
    with compiling_for_tpu("v6e"):
        forward(op, dtype, TPU_SAMPLES)
        if dtype == torch.float32 and _has_gradient(op, dtype):
            with contextlib.suppress(NothingToCheck):
                gradient(op, dtype, TPU_SAMPLES)


def bounded(op, dtype):
    """Results and gradients where every dimension has padding, full of NaNs."""
    # XLA's cheap emitters take exponential time on a long chain of masked windows.
    usual = {"xla_cpu_use_fusion_emitters": True}
    with torch.tpu.compiler.custom_compiler_options(usual), poisoned_padding():
        forward(op, dtype, BOUNDED_SAMPLES)
        if _has_gradient(op, dtype):
            with contextlib.suppress(NothingToCheck):
                gradient(op, dtype, BOUNDED_SAMPLES)


def compiled(op, dtype):
    """Results and gradients under torch.compile."""
    torch._dynamo.reset()
    variant, function = copy.copy(op), torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs))
    variant.op = lambda *args, **kwargs: (
        function if any(x.is_tpu for x in tensors_in(args)) else op.op
    )(*args, **kwargs)
    (gradient if _has_gradient(op, dtype) else forward)(variant, dtype, COMPILED_SAMPLES)
    forward(variant, dtype, 1)


def _has_gradient(op, dtype):
    return op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")


def cases():
    for op in op_db:
        dtypes = [d for d in (torch.float32, *OTHER_DTYPES) if op.supports_dtype(d, "cpu")]
        if not dtypes:
            continue
        main = dtypes[0]
        checks = [
            ("forward", dtype, functools.partial(forward, count=None if dtype == main else SAMPLES))
            for dtype in dtypes
        ]
        checks.append(("noncontiguous", main, noncontiguous))
        checks.append(("bounded", main, bounded))
        if op.inplace_variant is not None:
            checks.append(("inplace", main, inplace))
        if op.supports_out:
            checks.append(("out", main, out))
        for dtype in (torch.float32, torch.complex64):
            if dtype in dtypes and _has_gradient(op, dtype):
                checks.append(("gradient", dtype, gradient))
        if op.error_inputs_func is not None:
            checks.append(("errors", main, errors))
        if zlib.crc32(op.full_name.encode()) % 6 == 0:
            checks.append(("compiled", main, compiled))
        # The other dtypes take turns, since libtpu compiles slowly.
        turn = dtypes[zlib.crc32(op.full_name.encode()) % len(dtypes)]
        checks += [("tpu", d, for_tpu) for d in dtypes if d in (main, torch.int64, turn)]
        for suite, dtype, check in checks:
            yield Case(suite, op.full_name, dtype, functools.partial(check, op, dtype))
