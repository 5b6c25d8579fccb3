"""The examples, transformers' Trainer, accelerate and TorchTitan, on several ranks."""

import contextlib
import io
import json
import os
import re
import runpy
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor

from tests.distributed import strategies
from tests.distributed.ranks import launch, results
from tests.distributed.test_launch import TORCHRUN, in_namespace
from tests.distributed.test_strategies import assert_matches
from tests.support import PROJECT

slow = pytest.mark.slow


def run_example(name, *flags):
    sys.argv = [name, "--log-every=1", *map(str, flags)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(PROJECT / "examples" / name / "train_sharded.py"), run_name="__main__")
    return printed.getvalue()


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


@pytest.mark.parametrize(
    ("name", "size", "flags"),
    [
        ("dlrm", 2, []),
        pytest.param("dlrm", 4, ["--compile"], marks=slow),
        pytest.param("llama", 2, ["--compile"], marks=slow),
        pytest.param("llama", 4, ["--tensor-parallel=2"], marks=slow),
    ],
)
def test_an_example_trains_as_one_cpu_process_does(name, size, flags, tmp_path):
    common = [
        "--steps=6",
        "--batch=8",
        *(["--context=16", PROJECT / "LICENSE"] if name == "llama" else []),
    ]
    (want,) = results(run_example, 1, name, "--device=cpu", *common)
    got = results(run_example, size, name, *common, *flags, TORCH_TPU_CACHE_DIR=tmp_path)[0]
    assert len(losses_in(want)) == 6
    assert losses_in(got) == pytest.approx(losses_in(want), abs=1e-3)
    assert " 0 compiles once warm" in got and " 0 CPU fallbacks" in got


@slow
@pytest.mark.parametrize("name", ["dlrm", "llama"])
def test_an_example_resumes_on_more_ranks(name, tmp_path):
    def losses(size, folder, *steps):
        flags = [name, "--batch=8", f"--checkpoint={tmp_path / folder}"]
        return [losses_in(results(run_example, size, *flags, f"--steps={n}")[0]) for n in steps][-1]

    losses(2, "moved", 2)
    assert losses(4, "moved", 4) == pytest.approx(losses(1, "stayed", 2, 4), abs=1e-3)


def is_sharded(model):
    weights = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    return any(weight.to_local().numel() < weight.numel() for weight in weights)


def with_accelerate(accelerator=None):
    from accelerate import Accelerator

    accelerator = accelerator or Accelerator()
    model = strategies.make_model()
    model, optimizer = accelerator.prepare(model, strategies.make_optimizer(model))
    losses = []
    for step in range(strategies.STEPS):
        x, y = (t.chunk(2)[accelerator.process_index] for t in strategies.batch(step))
        loss = (model(x.to(accelerator.device)) - y.to(accelerator.device)).square().mean()
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    assert loss.device == torch.device("tpu", accelerator.process_index)
    return losses, strategies.weights_of(accelerator.unwrap_model(model)), is_sharded(model)


def test_accelerate_synchronises_gradients():
    for outcome in results(with_accelerate, 2):
        assert_matches(outcome, strategies.reference(), "accelerate")


def with_an_accelerate_that_we_cannot_teach():
    from accelerate import Accelerator, DistributedType, PartialState

    PartialState._prepare_backend = lambda *_: (None, DistributedType.NO)
    Accelerator()


def test_accelerate_raises_where_it_would_not_synchronise():
    for outcome in launch(with_an_accelerate_that_we_cannot_teach, 2):
        assert outcome.status == 1 and "would not synchronise gradients" in outcome.output


def sharded_by_accelerate():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
    )
    return with_accelerate(Accelerator(fsdp_plugin=plugin))


@slow
def test_accelerate_runs_fsdp2():
    for outcome in results(sharded_by_accelerate, 2):
        assert_matches(outcome, strategies.reference(), "accelerate")
        assert outcome[2]


def with_trainer(folder, way):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    use_cpu, tensor_ranks = way == "cpu", 2 if "tensor" in way else 1
    data_ranks = int(os.environ["WORLD_SIZE"]) // tensor_ranks
    if "tensor" in way:
        model.save_pretrained(start := folder / f"start{os.environ['RANK']}", is_main_process=True)
        config = DistributedConfig(tp_size=tensor_ranks, fsdp_size=data_ranks)
        model = LlamaForCausalLM.from_pretrained(start, distributed_config=config)
    arguments = TrainingArguments(
        folder,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if way == "fsdp" else {}),
        per_device_train_batch_size=8 // data_ranks,
        max_steps=4,
        learning_rate=0.5,
        optim="sgd",
        logging_steps=1,
        use_cpu=use_cpu,
        report_to=[],
        save_strategy="no",
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert model.device.type == ("cpu" if use_cpu else "tpu")
    assert is_sharded(model) == (way not in ("cpu", "ddp"))
    assert not torch.tpu.metrics()["fallbacks"]
    return [*losses, trainer.evaluate()["eval_loss"]], strategies.weights_of(model)


@slow
@pytest.mark.parametrize(
    ("way", "size"), [("ddp", 2), ("fsdp", 2), ("tensor", 2), ("fsdp, tensor", 4)]
)
def test_the_trainer_trains_as_one_cpu_process_does(way, size, tmp_path):
    (want,) = results(with_trainer, 1, tmp_path / "one", "cpu")
    for outcome in results(with_trainer, size, tmp_path / "many", way):
        assert_matches(outcome, want, way)


@slow
def test_torchtitan_trains_its_debug_llama(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    python = PROJECT / "build/titan/bin/python"
    if not python.exists():
        pytest.skip("run `make titan` first")
    words = ["<s>", "</s>", *(f"w{i}" for i in range(50))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    for folder in ("tokenizer", "data"):
        (tmp_path / folder).mkdir()
    tokenizer.save(str(tmp_path / "tokenizer/tokenizer.json"))
    special = {"bos_token": words[0], "eos_token": words[1]}
    (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    lines = (json.dumps({"text": " ".join(words[2 + i % 9 :])}) + "\n" for i in range(200))
    (tmp_path / "data/train.jsonl").write_text("".join(lines))
    output = in_namespace(
        f"{TORCHRUN} --nproc-per-node 2 -m torch_tpu.integrations.torchtitan --module llama3 "
        f"--config llama3_debugmodel --hf-assets-path {tmp_path}/tokenizer "
        f"--dataloader.dataset-path {tmp_path}/data --dump-folder {tmp_path}/out "
        "--training.steps 5 --training.seq-len 128 --training.local-batch-size 2",
        PYTHON=str(python),
        HF_HOME=str(tmp_path / "hub"),
        HF_HUB_OFFLINE="1",
        TORCH_TPU_CACHE_DIR=str(tmp_path / "cache"),
    )
    losses = dict(re.findall(r"step: +(\d+) .*?loss: +([\d.]+)", output))
    print(losses)
    assert float(losses["5"]) < float(losses["1"]) - 1, output
