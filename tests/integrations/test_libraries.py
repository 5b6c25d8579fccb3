"""accelerate, diffusers, Lightning and the quick-start notebook."""

import lightning
import nbformat
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator, init_empty_weights, load_checkpoint_and_dispatch
from accelerate.utils import GradScalerKwargs
from diffusers import (
    AutoencoderKL,
    DDPMPipeline,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from nbclient import NotebookClient
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.support import on_each
from tests.support import PROJECT, to_cpu
from torch_tpu.integrations.lightning import TPUAccelerator

slow = pytest.mark.slow
SMALL_UNET = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4}


def regression():
    torch.manual_seed(0)
    x = torch.randn(64, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    return model, DataLoader(TensorDataset(x, x[:, :1] - x[:, 1:2]), batch_size=16)


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-4), ("bf16", 4 * 2**-7)])
def test_accelerate_trains_and_restores(tmp_path, precision, tolerance):
    def run(device):
        accelerator = Accelerator(
            cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2
        )
        model, data = regression()
        dtypes = set()
        model[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        model, optimizer, data = accelerator.prepare(model, optimizer, data)

        def epoch():
            for x, y in data:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := F.mse_loss(model(x), y))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                yield accelerator.gather(loss).item()

        first = list(epoch())
        accelerator.save_state(tmp_path / device)
        second = list(epoch())
        accelerator.load_state(tmp_path / device)
        assert list(epoch()) == pytest.approx(second, rel=1e-5)
        assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float32}
        return first + second

    got, want = on_each(run)
    assert sum(got[4:]) < 0.8 * sum(got[:4])
    assert_close(got, want, rtol=tolerance, atol=0)


def test_accelerate_scales_float16():
    scaling = GradScalerKwargs(init_scale=2.0**30, backoff_factor=2.0**-20)
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling])
    (model, data), (want, _) = regression(), regression()
    x, y = next(iter(data))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    skipped = []
    for _ in range(2):
        optimizer.zero_grad()
        accelerator.backward(F.mse_loss(model(x.tpu()), y.tpu()))
        optimizer.step()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert (skipped, accelerator.scaler.get_scale()) == ([True, False], 2**10)
    assert accelerator.mixed_precision == "fp16" and Accelerator().scaler.is_enabled()
    F.mse_loss(want(x), y).backward()
    torch.optim.SGD(want.parameters(), lr=0.1).step()
    assert_close(to_cpu(model.state_dict()), want.state_dict(), rtol=0, atol=2**-10)


@slow
@pytest.mark.parametrize("first", ["accelerate", "torch"])
def test_accelerate_takes_float16_whichever_is_imported_first(python, first):
    program = f"import {first}, accelerate; a = accelerate.Accelerator(mixed_precision='fp16')"
    assert python(f"{program}; print(a.device, a.scaler.get_scale())") == "tpu 65536.0\n"


@slow
def test_accelerate_knows_when_the_plugin_is_out_of_memory(python):
    program = """
        import psutil, resource, torch
        from accelerate.utils.memory import should_reduce_batch_size
        from torch_tpu import _C
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, -1))
        x = torch.ones(2**16, device="tpu")
        x.cpu()
        _C.set_memory_limit(0, 2**62)
        try:
            kept = x[:, None] * x
            torch.tpu.synchronize()
        except torch.OutOfMemoryError as error:
            print(should_reduce_batch_size(error), "device allows" in str(error))
    """
    assert python(program) == "True False\n"


@pytest.mark.parametrize(
    "device_map", ["auto", {"": "tpu"}, {"0": 0, "1": 0, "2": "disk"}], ids=str
)
def test_accelerate_dispatches_a_checkpoint(tmp_path, device_map):
    model, data = regression()
    save_file(model.state_dict(), path := str(tmp_path / "model.safetensors"), {"format": "pt"})
    with init_empty_weights():
        empty, _ = regression()
    loaded = load_checkpoint_and_dispatch(empty, path, device_map, offload_folder=tmp_path)
    x = data.dataset.tensors[0]
    assert loaded[0].weight.is_tpu
    assert_close(loaded(x.tpu()).cpu(), model(x))


def denoised(pipeline, **options):
    generator = torch.Generator().manual_seed(0)
    output = pipeline(num_inference_steps=3, generator=generator, output_type="np", **options)
    return torch.from_numpy(output.images)


def test_a_diffusers_pipeline_draws_the_cpus_images():
    def run(device):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(8, **SMALL_UNET, **blocks)
        return denoised(DDPMPipeline(unet, DDPMScheduler()).to(device))

    got, want = on_each(run)
    assert_close(got, want, rtol=0, atol=1e-3)
    assert want.std() > 0.1


@slow
@pytest.mark.parametrize("scheduler", [EulerDiscreteScheduler, DPMSolverMultistepScheduler])
def test_stable_diffusion_draws_the_cpus_images(scheduler):
    def run(device):
        unet = UNet2DConditionModel(
            8,
            **SMALL_UNET,
            down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"],
            cross_attention_dim=8,
            attention_head_dim=2,
        )
        vae = AutoencoderKL(**SMALL_UNET)
        parts = (vae, None, None, unet, scheduler(steps_offset=1), None, None)
        pipeline = StableDiffusionPipeline(*parts, requires_safety_checker=False).to(device)
        wanted, unwanted = torch.randn(2, 1, 5, 8).to(device)
        return denoised(pipeline, prompt_embeds=wanted, negative_prompt_embeds=unwanted)

    got, want = on_each(run)
    assert_close(got, want, rtol=0, atol=1e-3)
    assert want.std() > 0.05


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.data = regression()
        self.losses, self.kinds = [], set()

    def training_step(self, batch, _):
        guess = self.model(batch[0])
        loss = F.mse_loss(guess, batch[1])
        self.kinds.add((str(guess.device), guess.dtype))
        self.losses.append(loss.item())
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("error", F.mse_loss(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


def fit(accelerator, folder, epochs=2, resume=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=accelerator,
        max_epochs=epochs,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        gradient_clip_val=1.0,
        **quiet | options,
    )
    module = Regression()
    trainer.fit(module, module.data, module.data, ckpt_path=resume)
    return trainer, module


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("32-true", torch.float32, 1e-4),
        ("bf16-mixed", torch.bfloat16, 4 * 2**-7),
        ("16-mixed", torch.float16, 4 * 2**-7),
    ],
)
def test_lightning_follows_the_cpu(tmp_path, precision, dtype, tolerance):
    trainer, got = fit(TPUAccelerator(), tmp_path, precision=precision)
    _, want = fit("cpu", tmp_path)
    assert (got.kinds, want.kinds) == ({("tpu:0", dtype)}, {("cpu", torch.float32)})
    if dtype == torch.float16:
        assert trainer.precision_plugin.scaler.get_scale() > 1
        # The scaler skips steps until its scale fits.
        assert_close(got.losses[0], want.losses[0], rtol=tolerance, atol=0)
    else:
        assert_close(got.losses, want.losses, rtol=tolerance, atol=0)
    assert trainer.callback_metrics["error"] < 0.5 * got.losses[0]


def test_lightning_resumes_on_the_device_that_it_is_given(tmp_path):
    last = torch.tpu.device_count() - 1
    trainer, first = fit(TPUAccelerator(), tmp_path, epochs=1, callbacks=[DeviceStatsMonitor()])
    assert "allocated_bytes" in next(tmp_path.rglob("metrics.csv")).read_text()
    checkpoint = trainer.checkpoint_callback.best_model_path
    with torch.tpu.device(0):
        _, second = fit(TPUAccelerator(), tmp_path, resume=checkpoint, devices=[last])
    assert second.kinds == {(f"tpu:{last}", torch.float32)}
    assert_close(first.losses + second.losses, fit("cpu", tmp_path)[1].losses, rtol=1e-4, atol=0)


@pytest.mark.parametrize("device", ["tpu", "cpu"])
def test_lightning_keeps_the_users_scaler(tmp_path, device):
    scaler = torch.amp.GradScaler(device, init_scale=4)
    plugin = MixedPrecision("16-mixed", "cuda", scaler)
    trainer, module = fit(TPUAccelerator(), tmp_path, epochs=1, plugins=[plugin])
    assert trainer.precision_plugin.scaler is scaler and scaler.get_scale() == 4
    assert module.kinds == {("tpu:0", torch.float16)}


def test_lightning_finds_the_batch_size_that_fits(tmp_path):
    class Hungry(Regression):
        batch_size, validation_step = 2, None

        def train_dataloader(self):
            return DataLoader(self.data.dataset, self.batch_size)

        def training_step(self, batch, index):
            if len(batch[0]) > 4:
                torch.ones(2**45, device="tpu").cpu()
            return super().training_step(batch, index)

    trainer = lightning.Trainer(
        accelerator=TPUAccelerator(), default_root_dir=tmp_path, logger=False
    )
    assert Tuner(trainer).scale_batch_size(Hungry(), steps_per_trial=1) == 4


@pytest.mark.parametrize("devices", [2, [0, 1], [99], "all"])
def test_lightning_is_told_of_one_device(devices):
    with pytest.raises(MisconfigurationException, match="Pass devices=1"):
        lightning.Trainer(accelerator=TPUAccelerator(), devices=devices)


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    # The kernel is another process, and this one may hold the only accelerator.
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(PROJECT / "examples/quickstart.ipynb", as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert float(printed.split("accuracy ")[1].split("%")[0]) > 95
    for line in ("'fallbacks': {}", "why: input", "IndexError", "same on the CPU: True"):
        assert line in printed
