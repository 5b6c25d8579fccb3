"""Changes how PyTorch's databases use the random generators, and leaves their samples the same."""

import contextlib
import random

import numpy
import torch
import torch.testing._utils
from torch.testing._internal import common_utils

from .case import SEED

_UNUSED_GENERATOR = torch.Generator().manual_seed(SEED).get_state()


def _seed_the_host(seed=common_utils.SEED):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def adjust_databases():
    # They hide their use of the generator, which is how a random sample is recognised here.
    torch.testing._utils.freeze_rng_state = contextlib.nullcontext
    # These two format the whole stack for each sample, which costs more than checking it does.
    common_utils.set_rng_seed = _seed_the_host
    common_utils.extract_test_fn = lambda: None


def drew_random_numbers():
    """Since the CPU's generator was given SEED."""
    return not torch.equal(torch.get_rng_state(), _UNUSED_GENERATOR)
