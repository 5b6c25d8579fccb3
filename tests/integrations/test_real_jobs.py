"""The benchmark's real jobs at their least scale, against the CPU."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks import jobs
from tests.integrations.support import forget_accelerates_device
from tests.support import total

pytestmark = pytest.mark.slow


def on_both(name, monkeypatch):
    """Samples are drawn on the host, since the two devices' random numbers differ."""
    multinomial, generator, results = torch.multinomial, torch.Generator(), []

    def draw(weights, *arguments, **options):
        drawn = multinomial(weights.cpu(), *arguments, **options | {"generator": generator})
        return drawn.to(weights.device)

    monkeypatch.setattr(torch, "multinomial", draw)
    for device in ("tpu", "cpu"):
        forget_accelerates_device()
        generator.manual_seed(0)
        before = total("ops")
        results.append(jobs.load(name)(device, 0))
        assert (total("ops") > before) == (device == "tpu")
    assert len(set(results[1])) > 1
    return results


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "ppo", "graphs", "ode"])
def test_training_follows_the_cpu(name, monkeypatch):
    # GRPO's loss is a sum of advantages, which is zero but for rounding.
    assert_close(*on_both(name, monkeypatch), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["whisper", "beam_search"])
def test_decoding_gives_the_cpus_text(name, monkeypatch):
    got, want = on_both(name, monkeypatch)
    assert got == want
