"""The checks of `module_db`: outputs, gradients and buffers, in training and in evaluation."""

import copy
import functools
import itertools

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import users_emitters

from . import tolerances
from .case import SEED, Case, some
from .compare import assert_same_types, misses_of
from .seeding import drew_random_numbers
from .transfer import copy_to, in_double, tensors_in, to_host

DTYPE = torch.float32
SAMPLES = 4


def _built(info, sample, training):
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    arguments = sample.forward_input.args, sample.forward_input.kwargs
    if info.is_lazy:
        # Both devices need the same parameters, which the first call draws.
        module(*arguments[0], **arguments[1])
    return module.to(DTYPE).train(training), arguments


def _in_channels_last(module, arguments):
    def convert(x):
        if x.dim() != 4:
            return x
        return x.detach().to(memory_format=torch.channels_last).requires_grad_(x.requires_grad)

    return (
        copy.deepcopy(module).to(memory_format=torch.channels_last),
        tree_map_only(torch.Tensor, convert, arguments),
    )


def _has_channels_last_check(info, training):
    """PyTorch checks the memory format of every module that its table does not excuse."""
    return not any(
        getattr(entry, "test_name", None) == "test_memory_format"
        and entry.is_active("TestModule", entry.test_name, "cpu", DTYPE, {"training": training})
        for entry in info.decorators
    )


def _gradients(outputs, leaves):
    outputs = [y for y in outputs if y.requires_grad]
    leaves = [x for x in leaves if x.requires_grad]
    if not outputs or not leaves:
        return ()
    source = torch.Generator().manual_seed(SEED)
    # Sixteenths, so that every precision gets the same numbers.
    seeds = [(torch.randint(-16, 17, y.shape, generator=source) / 16).to(y) for y in outputs]
    return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def _run(module, arguments, with_grad, device, double=False):
    packed = tree_leaves(arguments, is_leaf=lambda node: isinstance(node, PackedSequence))
    stay = [node.batch_sizes for node in packed if isinstance(node, PackedSequence)]
    module, (args, kwargs) = copy.deepcopy(module).to(device), copy_to(arguments, device, stay)
    if double:
        module, (args, kwargs) = module.double(), in_double((args, kwargs))
    leaves = [*tensors_in((args, kwargs)), *module.parameters()]
    # A module that works in place may not be given a leaf.
    if getattr(module, "inplace", False):
        args = tree_map_only(torch.Tensor, torch.clone, args)
    torch.default_generator.manual_seed(SEED)
    with torch.set_grad_enabled(with_grad):
        outputs = module(*args, **kwargs)
    return outputs, _gradients(tensors_in(outputs), leaves), list(module.buffers())


def _variants(info):
    """Yields a description, whether to check formats, tolerances, and `_run` less its device."""
    for training in (True, False):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=DTYPE, requires_grad=True, training=training
        )
        for number, sample in some(samples, SAMPLES):
            forms = {False: _built(info, sample, training)}
            has_image = any(x.dim() == 4 for x in tensors_in(forms[False][1]))
            if has_image and _has_channels_last_check(info, training):
                forms[True] = _in_channels_last(*forms[False])
            # Without autograd, evaluation may take a fast path.
            modes = (True,) if training else (True, False)
            for channels_last, with_grad in itertools.product(forms, modes):
                tests = tolerances.CHANNELS_LAST if channels_last else tolerances.MODULE
                yield (
                    f"sample {number} {sample.desc}: {training=}, {with_grad=}, {channels_last=}",
                    channels_last,
                    tolerances.declared(info, tests, DTYPE, training=training),
                    functools.partial(_run, *forms[channels_last], with_grad),
                )


def _formats(outputs):
    return [y.is_contiguous(memory_format=torch.channels_last) for y in tensors_in(outputs)]


def check(info, findings):
    with users_emitters():
        _compare(info, findings)


def _compare(info, findings):
    pending = []
    for description, channels_last, declared, run in _variants(info):
        try:
            want = run("cpu")
        except Exception:
            continue
        is_random = drew_random_numbers()
        findings.samples += 1
        with findings.at(description.__str__):
            pending.append((description, channels_last, declared, run, run("tpu"), want, is_random))
    for description, channels_last, declared, run, got, want, is_random in pending:
        with findings.at(description.__str__) as misses:
            if is_random:
                assert_same_types(to_host(got), want)
            else:
                misses += misses_of(
                    to_host(got),
                    to_host(want),
                    declared,
                    lambda run=run: to_host(run("cpu", double=True)),
                )
            if channels_last:
                assert _formats(got[0]) == _formats(want[0]), "the memory formats differ"


def cases():
    for info in module_db:
        if DTYPE in info.dtypes:
            yield Case("module", info.name, DTYPE, functools.partial(check, info))
