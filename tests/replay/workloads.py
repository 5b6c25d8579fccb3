"""Runs one workload as a dry run, and writes its programs as JSON.

python -m tests.replay.workloads WORKLOAD TARGET FILE
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.conformance.transfer import copy_to, tensors_in
from torch_tpu import _C, _settings, _xla_options
from torch_tpu._distributed import groups

TEXT = "story.txt --batch=4 --context=16 --sample=4"
EXAMPLES = [
    f"mingpt {TEXT} --layers=4",
    f"llama {TEXT}",
    f"qwen {TEXT}",
    "resnet --batch=16 --side=16",
    "dlrm",
    "dlrm --mode=strict",
    "unet --batch=2 --sample=1 --sample-steps=2",
]
OTHER_DTYPES = [torch.bfloat16, torch.int64, torch.float64, torch.complex64, torch.uint8]


def examples():
    from tests.support import PROJECT

    sys.path.insert(0, str(PROJECT))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("story.txt").write_text("The heart fills, and then it empties again. " * 30)
        for command in EXAMPLES:
            sys.argv = [*command.split(), "--steps=3"]
            with torch.tpu.set_eager_mode("fused"):
                importlib.import_module(f"examples.{sys.argv[0]}.train").main()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(50, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(3))
        )

    def forward(self, tokens):
        states = self.layers(self.mix(self.words(tokens).mT).mT)
        return F.cross_entropy(F.linear(states, self.words.weight).mT, tokens)


def _train(lengths, transform=lambda model: model, dtype=torch.float32):
    model = Tagger().to("tpu", dtype)
    forward, optimizer = transform(model), torch.optim.AdamW(model.parameters())
    for length in lengths:
        optimizer.zero_grad()
        loss = forward(torch.randint(50, (5, length)).to("tpu"))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        loss.item()


def dynamic_shapes():
    for dtype in (torch.float32, torch.bfloat16):
        _train([9, 11, 13, 70, 23, 140, 11], dtype=dtype)
    cache = torch.zeros(2, 1, 8, device="tpu")
    for _ in range(40):
        cache = torch.cat([cache, cache.softmax(1).sum(1, keepdim=True)], 1)
        cache.argmax().item()


def compiled_graphs():
    _train([9, 9, 9, 11, 13], torch.compile)


def collectives():
    from tests.distributed import collectives, strategies

    groups.stand_in_for_world([(chip, [chip // 2, chip % 2]) for chip in range(4)], rank=1)
    dist.init_process_group("tpu_dist")
    collectives.run_all(compares=False)
    for strategy in (strategies.ddp, strategies.fsdp_bfloat16):
        strategies.run(strategy)
    strategies.run(strategies.tensor_parallel, "spmd_safe")
    dist.destroy_process_group()


def serving():
    from tests.serving.test_runner import Model, generator_of

    generator_of(Model()).warm_up(lambda _: None)


def _call(op, sample, padded):
    args, kwargs = copy_to(((sample.input, *sample.args), sample.kwargs), "tpu")
    tensors = [x for x in tensors_in((args, kwargs)) if x.is_tpu]
    for tensor in tensors if padded else ():
        for dim, size in enumerate(tensor.shape):
            torch.tpu.mark_dynamic(tensor, dim, max=size + 2)
    # Values are placeholders, which some ops refuse. The programs up to there still count.
    with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        results = tensors_in(op(*args, **kwargs))
        if outputs := [y for y in results if y.requires_grad]:
            leaves = [x for x in tensors if x.requires_grad]
            seeds = [y.detach() for y in outputs]
            results += torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        torch.tpu.synchronize()


def opinfos():
    """Two samples of each op in float32, exact and padded, and one in another dtype."""
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        other = OTHER_DTYPES[zlib.crc32(op.full_name.encode()) % len(OTHER_DTYPES)]
        for dtype in (d for d in (torch.float32, other) if op.supports_dtype(d, "cpu")):
            trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=trains))
            for sample in samples[len(samples) // 2 :][:1] + samples[-1:] * (dtype != other):
                if all(x.layout == torch.strided for x in tensors_in((sample.input, sample.args))):
                    _call(op, sample, padded=False)
                    _call(op, sample, padded=True)
        _C.forget_sizes()


WORKLOADS = [opinfos, examples, dynamic_shapes, compiled_graphs, collectives, serving]


def record(workload, target):
    setup = _C.DryRun()
    # DDP reads what its collectives give, so those have to run.
    setup.shapes_only, setup.capacity = workload is not collectives, 2**40
    setup.local_options = _xla_options.for_guests() | {"xla_backend_optimization_level": 0}
    setup.locate, setup.on_read, setup.on_fallback = lambda: 0, lambda *_: False, lambda *_: None
    _C.begin_dry_run(setup)
    _xla_options.lower_for(_C.Target.named(target))
    torch.manual_seed(0)
    workload()
    torch.tpu.synchronize()
    log = _C.dry_run_notes(_settings.current().lowered_for)
    texts = [
        f"// {sorted(options.items())}\n{text}" for text, options, *_ in log["programs"].values()
    ]
    return {"programs": texts, "launches": [launch[0] for launch in log["launches"]]}


if __name__ == "__main__":
    name, target, path = sys.argv[1:]
    path = os.path.abspath(path)
    Path(path).write_text(json.dumps(record({w.__name__: w for w in WORKLOADS}[name], target)))
