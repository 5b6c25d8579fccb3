"""libtpu on a host with no TPU."""

import pytest

from _systole import chips
from tests.runtime.test_process import FIRST_USE

pytestmark = pytest.mark.libtpu


@pytest.mark.skipif(bool(chips.tpus_on_bus()), reason="this host has a TPU")
def test_asking_for_a_missing_tpu_never_runs_on_the_cpu(python):
    output = python(FIRST_USE, TORCH_TPU_PLATFORM="tpu", TPU_LOG_DIR="disabled")
    assert output.count("The PCI bus shows no TPU") == 2
