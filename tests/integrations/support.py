import re

import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import to_cpu, total

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def tiny_llama(**changes):
    """The same weights each time, and large enough ones that the tokens differ."""
    torch.manual_seed(0)
    sizes = TINY | {"num_key_value_heads": 2, "initializer_range": 0.2} | changes
    config = AutoConfig.for_model("llama", pad_token_id=0, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config).eval()


def forget_accelerates_device():
    """accelerate keeps its first choice for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def on_each(program):
    """The results of `program("tpu")` and `program("cpu")`.

    Libraries choose the tpu unasked, so this checks that each run was where it should be.
    """
    results = []
    for device in ("tpu", "cpu"):
        forget_accelerates_device()
        torch.manual_seed(0)
        before = total("ops")
        results.append(to_cpu(program(device)))
        assert (total("ops") > before) == (device == "tpu")
    return results


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (.*)$", output, re.MULTILINE)]
