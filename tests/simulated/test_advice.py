"""explain() ends with what to change. Each script plants one loss, whose least cost is known."""

import re

SCRIPT = """
import time, warnings, torch
from tools import simulator
warnings.simplefilter("ignore")
x = torch.ones(8, 8).to("tpu")
{}
torch.tpu.synchronize()
print(torch.tpu.explain())
"""


def advice(python, code):
    """The seconds and the text of each item."""
    report = python(SCRIPT.format(code), TORCH_TPU_FALLBACK="warn")
    ending = report.split("What to change, largest cost first:\n")[1]
    items = [(float(s), text) for s, text in re.findall(r" *([\d.]+) s  (.*\n.*)\n", ending)]
    assert items == sorted(items, key=lambda item: -item[0])
    return items


def item_with(items, pattern):
    (found,) = [item for item in items if re.search(pattern, item[1])]
    return found


def test_reads_that_keep_host_and_device_from_overlapping(python):
    code = """
simulator.delay("launch", 0.1)
for _ in range(6):
    time.sleep(0.05)
    x.sum().item()"""
    seconds, text = item_with(advice(python, code), "^reads")
    assert seconds >= 0.1 and "at <string>:10" in text and "every few steps" in text


def test_a_slow_host_leaves_the_device_idle(python):
    code = """
for _ in range(8):
    x = x.sin()
    torch.tpu.current_stream().query()
    time.sleep(0.2)"""
    items = advice(python, code)
    assert item_with(items, "^an idle device")[0] >= 0.4
    assert not any(text.startswith("reads") for _, text in items)


def test_a_fallback_has_its_time_and_its_line(python):
    code = """
library = torch.library.Library("slow", "DEF")
library.define("op(Tensor x) -> Tensor")
library.impl("op", lambda x: time.sleep(0.1) or x.clone(), "CPU")
for _ in range(3):
    torch.ops.slow.op(x)"""
    seconds, text = item_with(advice(python, code), "^fallbacks")
    assert seconds >= 0.3 and "slow::op ran on the CPU 3 times at <string>:11" in text


def test_a_line_that_keeps_compiling_is_apart_from_the_first_compiles(python):
    code = """
simulator.delay("compile", 0.05)
torch.tpu.set_dynamic_shapes(False)
x.cos().cpu()
for size in range(1, 21):
    torch.ones(size).to("tpu").neg().cpu()"""
    items = advice(python, code)
    seconds, text = item_with(items, "20 similar programs at <string>:11")
    assert seconds >= 1 and "Pad to a few" in text
    assert "disk cache" in item_with(items, "^compiles: 1 other program\n")[1]


def test_padding_costs_its_share_of_the_devices_time(python):
    code = """
simulator.delay("launch", 0.1)
for _ in range(4):
    y = torch.ones(64, 128).to("tpu")
    torch.tpu.mark_dynamic(y, 0, max=256)
    z = y.sin().cos()
    torch.tpu.synchronize()"""
    seconds, text = item_with(advice(python, code), "^padding")
    assert seconds >= 0.3 and "75% of the bytes" in text
