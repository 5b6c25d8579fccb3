"""The checks of `op_db`.

Each check records all its samples before it reads any, so that they compile as one program.
"""

import copy
import functools
import zlib

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from tests.environment import HAS_LIBTPU
from tests.for_tpu import compiling_for_tpu, lowering_for_tpu
from tests.support import poisoned_padding, users_emitters
from torch_tpu import _settings

from . import tolerances
from .canonical import CANONICAL, UNINITIALIZED
from .case import SEED, Case, some
from .compare import assert_same_types, misses_of
from .seeding import drew_random_numbers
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
# With all five dimensions of the kernel padded as well, one sample would run for minutes.
FIXED_KERNEL = {"nn.functional.conv_transpose3d"}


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


def _compare(op, findings, samples, program, declared, canonical=True):
    """`program(sample, args, kwargs, device)` runs on copies, which it may write to."""

    def run(sample, device, convert=lambda tree: tree):
        args, kwargs = convert(_copy(op, _arguments(sample), device))
        torch.default_generator.manual_seed(SEED)
        if _settings.current().check_padding:
            _mark_every_dimension(
                tensors_in(args[0] if op.name in FIXED_KERNEL else (args, kwargs))
            )
        return program(sample, args, kwargs, device), tensors_in((args, kwargs))

    def read(sample, outcome):
        result, operands = to_host(outcome)
        if canonical and op.name in CANONICAL:
            args, kwargs = to_host(_arguments(sample))
            result = CANONICAL[op.name](result, *args, **kwargs)
        return result, operands

    def describe(number, sample):
        return lambda: f"sample {number}: {sample.summary()[:400]}"

    pending = []
    for number, sample in samples:
        try:
            want = run(sample, "cpu")
        except Exception:
            continue
        is_random = drew_random_numbers()
        findings.samples += 1
        with findings.at(describe(number, sample)):
            pending.append((number, sample, run(sample, "tpu"), want, is_random))
    for number, sample, got, want, is_random in pending:
        with findings.at(describe(number, sample)) as misses:
            if is_random or op.name in UNINITIALIZED:
                assert_same_types(to_host(got), want)
                continue
            misses += misses_of(
                read(sample, got),
                read(sample, want),
                declared,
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


def forward(op, dtype, findings, count=SAMPLES):
    declared = tolerances.declared(op, tolerances.VALUES, dtype)
    _compare(op, findings, _samples(op, dtype, count), _call(op), declared)


def noncontiguous(op, dtype, findings):
    samples = [(number, sample.noncontiguous()) for number, sample in _samples(op, dtype)]
    declared = tolerances.declared(op, tolerances.NONCONTIGUOUS, dtype)
    _compare(op, findings, samples, _call(op), declared)


def inplace(op, dtype, findings):
    def program(_sample, args, kwargs, _device):
        result = op.inplace_variant(*args, **kwargs)
        assert result is args[0]
        return result

    samples = [pair for pair in _samples(op, dtype) if not pair[1].broadcasts_input]
    _compare(op, findings, samples, program, tolerances.declared(op, tolerances.INPLACE, dtype))


def out(op, dtype, findings):
    def program(sample, args, kwargs, device):
        def destination(like):
            # An empty one has to be resized, and a strided one written through.
            if like.numel() % 2 == 1:
                return torch.empty(0, dtype=like.dtype, device=device)
            # Some of the CPU's kernels ignore the strides of `out`, and so could be no oracle.
            if device == "cpu":
                return torch.ones(like.shape, dtype=like.dtype)
            return torch.ones(*like.shape, 2, dtype=like.dtype).to(device)[..., 0]

        # Reading the device's operands back would cut the program.
        on_host = to_host((args, kwargs)) if device == "cpu" else _arguments(sample)
        cpu_args, cpu_kwargs = _copy(op, on_host, "cpu")
        outs = tree_map_only(torch.Tensor, destination, op(*cpu_args, **cpu_kwargs))
        outs = tuple(outs) if isinstance(outs, tuple) else outs
        op(*args, **kwargs, out=outs)
        return outs

    declared = tolerances.declared(op, tolerances.OUT, dtype)
    _compare(op, findings, _samples(op, dtype), program, declared)


def gradient(op, dtype, findings, count=SAMPLES):
    def program(sample, args, kwargs, device):
        leaves = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        result = sample.output_process_fn_grad(op(*args, **kwargs))
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        source = torch.Generator().manual_seed(SEED)
        # Sixteenths, so that every precision gets the same numbers.
        seeds = [torch.randint(-16, 17, y.shape, generator=source) / 16 for y in outputs]
        seeds = [seed.to(y.dtype).to(y.device) for seed, y in zip(seeds, outputs, strict=True)]
        return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    samples = _samples(op, dtype, count, requires_grad=True)
    declared = tolerances.declared(op, tolerances.GRADIENT, dtype)
    _compare(op, findings, samples, program, declared, canonical=False)


def errors(op, _dtype, findings):
    def raised(sample, device):
        args, kwargs = _copy(op, _arguments(sample), device)
        try:
            to_host((op(*args, **kwargs), args))
            torch.tpu.synchronize()
        except Exception as error:
            return error
        return None

    for number, entry in enumerate(op.error_inputs("cpu")):
        want = raised(entry.sample_input, "cpu")
        if isinstance(want, entry.error_type):
            findings.samples += 1
            with findings.at(lambda number=number: f"error input {number}"):
                got = raised(entry.sample_input, "tpu")
                assert isinstance(got, type(want)), f"{got!r}, but the CPU raises {want!r}"


def for_tpu(op, dtype, findings):
    """The lowerings for a TPU give the right values here, and libtpu, if there, compiles them."""
    with compiling_for_tpu("v6e") if HAS_LIBTPU else lowering_for_tpu():
        forward(op, dtype, findings, TPU_SAMPLES)
        if dtype == torch.float32 and _has_gradient(op, dtype):
            gradient(op, dtype, findings, TPU_SAMPLES)


def bounded(op, dtype, findings):
    """Results and gradients where every dimension has padding, full of NaNs."""
    with users_emitters(), poisoned_padding():
        forward(op, dtype, findings, BOUNDED_SAMPLES)
        if _has_gradient(op, dtype):
            gradient(op, dtype, findings, BOUNDED_SAMPLES)


def pooled_gradient(op, dtype, findings):
    """The samples' sizes vary, so the later ones are padded."""
    with users_emitters():
        gradient(op, dtype, findings)


def compiled(op, dtype, findings):
    """Results and gradients under torch.compile."""
    torch._dynamo.reset()
    variant, function = copy.copy(op), torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs))
    variant.op = lambda *args, **kwargs: (
        function if any(x.is_tpu for x in tensors_in(args)) else op.op
    )(*args, **kwargs)
    if _has_gradient(op, dtype):
        gradient(variant, dtype, findings, COMPILED_SAMPLES)
    forward(variant, dtype, findings, COMPILED_SAMPLES)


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
                check = pooled_gradient if "max_pool" in op.name else gradient
                checks.append(("gradient", dtype, check))
        if op.error_inputs_func is not None:
            checks.append(("errors", main, errors))
        if zlib.crc32(op.full_name.encode()) % 6 == 0:
            checks.append(("compiled", main, compiled))
        # The other dtypes take turns, since libtpu compiles slowly.
        turn = dtypes[zlib.crc32(op.full_name.encode()) % len(dtypes)]
        checks += [("tpu", d, for_tpu) for d in dtypes if d in (main, torch.int64, turn)]
        for suite, dtype, check in checks:
            yield Case(suite, op.full_name, dtype, functools.partial(check, op, dtype))
