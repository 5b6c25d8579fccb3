"""Checkpoints, pickles and stored random state."""

import contextlib
import copy
import io
import pickle
import types

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from torch.utils.serialization import config

from tests.support import to_cpu


def state(device):
    grid = torch.arange(12.0).view(3, 4).to(device) * 2
    return {
        "grid": grid,
        "column": grid[:, 1],
        "transposed": torch.arange(6).view(2, 3).T.to(device),
        "half": torch.tensor([1.5, -2], dtype=torch.bfloat16, device=device),
        "mask": grid > 9,
        "complex": torch.tensor([1 + 2j], device=device).conj(),
        "empty": torch.empty(0, 2, device=device),
        "parameter": torch.nn.Parameter(torch.ones((), device=device)),
    }


def assert_whole(loaded, device="tpu"):
    want = state("cpu")
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert_close(to_cpu(loaded), want)
    assert loaded["transposed"].stride() == want["transposed"].stride()
    assert isinstance(loaded["parameter"], torch.nn.Parameter)
    loaded["column"].zero_()
    assert loaded["grid"][2].tolist() == [16, 0, 20, 22]


@pytest.mark.parametrize(
    "options",
    [{}, {"weights_only": False}, {"mmap": True}, {"map_location": "cpu"}],
    ids=lambda options: next(iter(options), "default"),
)
def test_save_and_load(tmp_path, options):
    torch.save(state("tpu"), tmp_path / "state.pt")
    assert_whole(torch.load(tmp_path / "state.pt", **options), options.get("map_location", "tpu"))


def test_the_old_file_format():
    file = io.BytesIO()
    torch.save(state("tpu"), file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert_whole(torch.load(file))


def test_a_mapped_file_is_not_written_through(tmp_path):
    torch.save(state("cpu"), tmp_path / "state.pt")
    for _ in range(2):
        assert_whole(torch.load(tmp_path / "state.pt", mmap=True, map_location="tpu"))


def test_a_checkpoint_opens_without_us(python, tmp_path):
    torch.save(state("tpu"), tmp_path / "state.pt")
    program = "import sys, torch; print(torch.load(sys.argv[1], map_location='cpu')['column'])"
    program += "; assert 'torch_tpu' not in sys.modules"
    output = python(["-c", program, tmp_path / "state.pt"], TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert output == "tensor([ 2., 10., 18.])\n"


def test_deepcopy():
    original = state("tpu")
    assert_whole(copy.deepcopy(original))
    assert_whole(original)


def test_pickle():
    loaded = pickle.loads(pickle.dumps(state("tpu")))
    assert all(tensor.is_tpu for tensor in loaded.values())
    assert_close(to_cpu(loaded), state("cpu"))


def test_safetensors_keeps_tied_weights(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model.to("tpu")

    saved, loaded, path = tied(), tied(), str(tmp_path / "model.safetensors")
    safetensors.torch.save_model(saved, path)
    safetensors.torch.load_model(loaded, path)
    assert len(safetensors.torch.load_file(path)) == 2
    assert_close(to_cpu(loaded.state_dict()), to_cpu(saved.state_dict()))


@pytest.mark.parametrize("device", ["tpu", "tpu:0", torch.device("tpu"), 0, "cpu"])
def test_safetensors_loads_onto_the_device(tmp_path, device):
    grid, path = torch.arange(12.0).view(3, 4), tmp_path / "grid.safetensors"
    safetensors.torch.save_file({"grid": grid}, path, metadata={"by": "test"})
    want = grid.to(device)
    assert_close(safetensors.torch.load_file(path, device=device), {"grid": want})
    with safetensors.safe_open(path, framework="pt", device=device) as file:
        assert isinstance(file, safetensors.safe_open)
        assert (file.keys(), file.metadata()) == (["grid"], {"by": "test"})
        assert file.get_slice("grid").get_shape() == [3, 4]
        assert_close(file.get_slice("grid")[1:, :2], want[1:, :2])
        assert_close(file.get_tensor("grid"), want)
    with pytest.raises(safetensors.SafetensorError, match="closed"):
        file.get_tensor("grid")


def failed():
    return torch.ones(2, device="tpu")[torch.tensor([5], device="tpu")]


def holder(tensor):
    module = torch.nn.Module()
    module.register_buffer("first", torch.ones(3, device="tpu"))
    module.register_buffer("last", tensor)
    return module


def save_to_an_open_file(saved, path, **options):
    with path.open("r+b") as file:
        torch.save(saved, file, **options)


OLD_FORMAT = {"_use_new_zipfile_serialization": False}
SAVERS = {
    "path": lambda x, path: torch.save(holder(x).state_dict(), path),
    "old format": lambda x, path: torch.save(holder(x), path, **OLD_FORMAT),
    "open file": lambda x, path: save_to_an_open_file(types.SimpleNamespace(x=x), path),
    "open file, old format": lambda x, path: save_to_an_open_file([x], path, **OLD_FORMAT),
    "storage": lambda x, path: torch.save(obj=x.untyped_storage(), f=path),
    "save_file": lambda x, path: safetensors.torch.save_file(holder(x).state_dict(), path),
    "save_model": lambda x, path: safetensors.torch.save_model(holder(x), path),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_failed_value_leaves_the_file_as_it_was(tmp_path, save):
    (path := tmp_path / "file").write_text("trained")
    tensor = failed()
    for _ in range(2):
        with pytest.raises(IndexError):
            save(tensor, path)
        assert path.read_text() == "trained"
    save(tensor.zero_(), path)
    assert path.read_bytes() != b"trained"


@pytest.mark.parametrize("pinned", [False, True])
def test_another_tensors_failure_never_leaves_half_a_file(tmp_path, pinned):
    torch.save(torch.zeros(2), path := tmp_path / "file")
    unread = failed()
    raised = pytest.raises(IndexError) if pinned else contextlib.nullcontext()
    with config.patch("save.use_pinned_memory_for_d2h", pinned), raised:
        torch.save(torch.ones(2, device="tpu"), path)
    assert torch.load(path).tolist() == [not pinned] * 2
    with pytest.raises(IndexError):
        unread.cpu()


def test_training_resumes_exactly():
    def setup():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to("tpu")
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 4, device="tpu")).square().sum().backward()
            optimizer.step()
        return to_cpu(model.state_dict())

    first, second, file = setup(), setup(), io.BytesIO()
    train(*first)
    torch.save([*(part.state_dict() for part in first), torch.tpu.get_rng_state()], file)
    want = train(*first)
    *states, random_state = torch.load(io.BytesIO(file.getvalue()))
    for part, saved in zip(second, states, strict=True):
        part.load_state_dict(saved)
    torch.tpu.set_rng_state(random_state)
    assert_close(train(*second), want, rtol=0, atol=0)


def test_version_1_of_the_random_state():
    """Stored states must keep their meaning: seed 7, offset 8, and the numbers that follow."""
    stored = torch.tensor([7, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0], dtype=torch.uint8)
    generator = torch.Generator("tpu").set_state(stored)
    assert (generator.initial_seed(), generator.get_offset()) == (7, 8)
    drawn = torch.rand(3, device="tpu", generator=generator) * 2**24
    assert drawn.tolist() == [14805306, 6522102, 3155715]
    assert generator.get_state().view(torch.int64).tolist() == [7, 12]
    with pytest.raises(RuntimeError, match="16 bytes"):
        generator.set_state(torch.get_rng_state())


def test_load_onto_the_device_keeps_sharing(device, tmp_path):
    """torch.load(map_location=device) puts tensors there with views still shared.

    pytorch/pytorch#125529
    """
    for origin in ("cpu", device):
        grid = torch.arange(6.0, device=origin).view(2, 3)
        torch.save({"grid": grid, "column": grid[:, 1]}, tmp_path / "state.pt")
        state = torch.load(tmp_path / "state.pt", map_location=device.type)
        assert {t.device.type for t in state.values()} == {device.type}
        state["column"].fill_(-1)
        assert state["grid"].tolist() == [[0, -1, 2], [3, -1, 5]]


def test_copy_and_deepcopy(device):
    """copy.copy aliases and deepcopy detaches a device tensor, both staying on the device.

    pytorch/xla#876
    """
    base = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device)
    shallow = copy.copy(base)
    deep, deep_tail = copy.deepcopy([base, base[2:]])
    shallow.mul_(10)
    deep_tail.neg_()
    assert {t.device.type for t in (shallow, deep, deep_tail)} == {device.type}
    assert base.tolist() == [10, 20, 30, 40]
    assert deep.tolist() == [1, 2, -3, -4]
