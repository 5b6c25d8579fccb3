"""The examples' checkpoints and data files, and what they say of bad ones."""

import errno
import os
import signal
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from examples.common import images, loop, parallel, text
from examples.dlrm.clicks import Criteo
from tests.distributed.ranks import results
from tests.integrations.support import losses

RUN = "dlrm --steps=6 --log-every=1"
SAVING = f"{RUN} --checkpoint=run.pt --save-every=2"


@pytest.mark.slow
def test_a_run_killed_while_saving_resumes_from_the_last_checkpoint(example, python):
    program = f"""
        import io, os, signal, sys, torch
        from examples.dlrm.train import main

        def save(state, file, whole=torch.save):
            if state["step"] < 4:
                return whole(state, file)
            whole(state, buffer := io.BytesIO())
            file.write(buffer.getvalue()[:5000])
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        torch.save, sys.argv = save, {SAVING.split()}
        main()
    """
    path = os.pathsep.join(filter(None, [str(text.PROJECT), os.environ.get("PYTHONPATH")]))
    python(program, status=-signal.SIGKILL, PYTHONPATH=path)
    assert Path("run.pt.partial").stat().st_size == 5000
    resumed = example(SAVING)
    assert "resumed from run.pt at step 2" in resumed
    assert_close(losses(resumed), losses(example(RUN))[2:], rtol=0, atol=1e-5)
    assert os.listdir() == ["run.pt"]


def test_a_full_disk_leaves_the_last_checkpoint(example, monkeypatch):
    example(SAVING, "--steps=2")
    whole = Path("run.pt").read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SystemExit, match=r"cannot write the checkpoint run\.pt.*No space"):
        example(SAVING)
    assert Path("run.pt").read_bytes() == whole
    assert os.listdir() == ["run.pt"]


@pytest.mark.parametrize(("first", "then"), [("tpu", "cpu"), ("cpu", "tpu")])
def test_a_checkpoint_resumes_on_another_device(example, first, then):
    example(SAVING, "--steps=2", "--device", first)
    saved = Path("run.pt").read_bytes()
    want = losses(example(SAVING, "--device", first))
    Path("run.pt").write_bytes(saved)
    assert_close(losses(example(SAVING, "--device", then)), want, rtol=0, atol=1e-4)
    assert len(want) == 4
    assert losses(example(SAVING)) == []


def test_dropout_goes_on_where_it_stopped(tmp_path, capsys):
    def run(steps, checkpoint):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout())
        settings = {"compile": False, "dtype": "float32", "batch": 2, "lr": 0.0, "log_every": 1}
        saving = {"checkpoint": checkpoint, "save_every": 9, "example": "", "size": ""}
        options = Namespace(device=torch.device("tpu"), steps=steps, **settings, **saving)
        loop.train(model, lambda x: model(x).sum(), lambda n: [torch.randn(n, 4)], options)
        return losses(capsys.readouterr().out)

    assert run(2, tmp_path / "run.pt") + run(4, tmp_path / "run.pt") == run(4, None)


@pytest.mark.parametrize("spoiled", ["weight", "state", "buffer"])
def test_what_is_not_finite_never_replaces_a_checkpoint(tmp_path, monkeypatch, spoiled):
    model, path, saved = torch.nn.Linear(2, 1), tmp_path / "run.pt", []
    model.register_buffer("mean", torch.tensor([-torch.inf]))
    # A clipped gradient cannot overflow the optimizer's squares.
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)

    def loss():
        if not path.exists():
            return model.weight.sum()
        saved.append(path.read_bytes())
        if spoiled == "buffer":
            model.mean.mul_(0)
        total = model.weight.sum()
        return {"weight": (total * 0).abs().sqrt(), "state": total * 1e30}.get(spoiled, total)

    settings = {"compile": False, "dtype": "float32", "batch": 1, "lr": 0.1, "log_every": 0}
    saving = {"checkpoint": path, "save_every": 1, "example": "", "size": ""}
    options = Namespace(device=torch.device("tpu"), steps=2, **settings, **saving)
    with pytest.raises(SystemExit, match="no longer finite"):
        loop.train(model, loss, lambda _: [], options)
    assert [path.read_bytes()] == saved


def spoil_one_rank(folder):
    model, steps = torch.nn.Linear(2, 1).to("tpu"), iter(range(2))

    def loss():
        total = model.weight.sum() + model.bias.sum()
        return (total * 0).abs().sqrt() if next(steps) and dist.get_rank() else total

    saving = {"checkpoint": folder, "save_every": 1, "log_every": 1, "seed": 0}
    options = Namespace(device=torch.device("tpu"), steps=2, batch=1, lr=0.1, **saving)
    with parallel.process_group(), pytest.raises(SystemExit, match="no longer finite"):
        parallel.train(model, loss, lambda _: [], options)


@pytest.mark.slow
def test_one_ranks_nan_stops_every_rank_from_saving(tmp_path):
    results(spoil_one_rank, 2, tmp_path)
    assert os.listdir(tmp_path) == ["step.1"]


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["top.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "is damaged"),
        (flip_a_weight, "fails its checksum"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"version": 2}, path), "has version 2"),
        (lambda path: torch.save(torch.load(path) | {"model": {}}, path), "Missing key"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_left_alone(example, harm, message):
    example(SAVING, "--steps=1", "--device=cpu")
    harm(path := Path("run.pt"))
    damaged = path.read_bytes()
    with pytest.raises(SystemExit, match=rf"(?s)run\.pt.*{message}"):
        example(SAVING)
    assert path.read_bytes() == damaged


def test_the_checkpoint_of_another_model_is_refused(example):
    command = "mingpt --device=cpu --steps=1 --sample=1 --layers=1 --checkpoint=run.pt"
    example(command)
    with pytest.raises(SystemExit, match="heads was 4, and this run's is 2"):
        example(command, "--heads=2")
    with pytest.raises(SystemExit, match="example was 'mingpt', and this run's is 'dlrm'"):
        example(SAVING)


@pytest.mark.parametrize("name", ["mingpt", "llama", "qwen", "resnet", "dlrm", "unet"])
def test_a_missing_model_or_data_is_named(example, tmp_path, name):
    (tmp_path / "bare").mkdir()
    (tmp_path / "empty").touch()
    for model in (tmp_path / "absent", tmp_path / "bare"):
        with pytest.raises(SystemExit, match=f"cannot load the model {model}: ."):
            example(name, "--model", model)
    for data, why in [
        ("absent", "No such file"),
        ("empty", "is empty|Not a directory"),
        ("bare", "has no|Is a directory"),
    ]:
        with pytest.raises(SystemExit, match=f"{data}.*({why})"):
            example(name, data)


def test_a_model_that_is_not_whole_is_named(example):
    config = GPT2Config(vocab_size=8, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained("model")
    with pytest.raises(SystemExit, match="cannot load the model model: it has no tokenizer"):
        example("llama --model=model")
    GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained("model")
    for name in ("llama", "mingpt"):
        with pytest.raises(SystemExit, match="model has 8 positions"):
            example(name, "--model=model")
    os.truncate("model/model.safetensors", 1000)
    with pytest.raises(SystemExit, match=r"cannot load the model model: .*header"):
        example("llama --model=model")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dlrm --device=tpu:9", "cannot use --device tpu:9"),
        ("dlrm --device=cpu --mode=strict", "--mode is for the tpu"),
        ("dlrm --device=cpu --lr=1e30 --steps=3", "the loss is nan"),
        ("dlrm --checkpoint=/dev/null/run.pt", "cannot write the checkpoint"),
        ("mingpt --prompt=\N{SNOWMAN}", "has no '\N{SNOWMAN}'"),
        ("unet --output=absent/a.png", "cannot write absent/a.png"),
    ],
)
def test_a_bad_flag_is_named(example, command, message):
    with pytest.raises(SystemExit, match=message):
        example(command)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_from_any_system(tmp_path, encoding, newline):
    path = tmp_path / "file.txt"
    path.write_text("naïve\ncafé\n", encoding, newline=newline)
    assert text.read_text(path) == text.read_text(tmp_path) == "naïve\ncafé\n"

    path.write_text(record() + record("0", "") + "\n", encoding, newline=newline)
    log = Criteo(path, rows=1000)
    assert log.numbers.tolist() == [[1] + [7] * 13, [0] * 14]
    # The CRC-32 of "68fd1e64" ends in these digits.
    assert log.ids.unique().tolist() == [627]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "file").write_text("café au lait" if encoding == "latin-1" else "tea", encoding)
    with pytest.raises(SystemExit, match=r"file .*not UTF-8"):
        text.read_text(tmp_path / "file")


def record(label="1", count="7"):
    return "\t".join([label, *[count] * 13, *["68fd1e64"] * 26]) + "\n"


def test_a_log_reads_the_same_from_a_spreadsheet(tmp_path):
    (tmp_path / "plain").write_text(record() * 2)
    row = record(count="7.0").replace("\t", ",").replace("68fd1e64", '"68fd1e64"')
    (tmp_path / "sheet").write_text("Label,I1,I2\n" + row + row.replace("\n", ",\n") + ",,,\n")
    plain, sheet = (Criteo(tmp_path / name, rows=1000) for name in ("plain", "sheet"))
    assert_close((sheet.numbers, sheet.ids), (plain.numbers, plain.ids))


@pytest.mark.parametrize(
    ("delimiter", "label", "count"),
    [(";", "1,0", "1200,00"), (",", "1E+00", "1.20E+03"), ("\t", "1.00", "1,2E+03")],
)
def test_a_log_reads_the_same_in_any_notation(tmp_path, delimiter, label, count):
    def read(text):
        (tmp_path / "log").write_text(text, "utf-8")
        log = Criteo(tmp_path / "log", rows=10**6)
        return log.numbers, log.ids

    plain = record(count="1200").replace("68fd1e64", "S\xe3o Paulo")
    row = record(label, count).replace("\t", delimiter).replace("68fd1e64", "Sa\u0303o\xa0Paulo")
    assert_close(read(f"sep={delimiter}\n{row * 2}"), read(plain * 2))


def test_a_folder_gives_its_texts_and_no_hidden_copy(tmp_path):
    for name in ("a.txt", "B.TXT", "in.txt/c.txt", ".ipynb_checkpoints/a.txt", "._a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert text.read_text(tmp_path).split() == ["B.TXT", "a.txt", "in.txt/c.txt"]


def test_dlrm_learns_a_criteo_log(example):
    Path("log.tsv").write_text((record() + record("0", "")) * 20)
    assert "accuracy 100.0%" in example("dlrm log.tsv --steps=30 --batch=8 --device=cpu")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1\t2\n", "found 2 fields"),
        (record("2"), "the label is '2'"),
        (record(""), "the label is ''"),
        (record(count="many"), "a count is 'many'"),
        (record(count="1.000"), "a count is '1.000'"),
        (record(count="1,000"), "a count is '1,000'"),
        (record(count="1.5"), "a count is '1.5'"),
        (record(count="1E+99"), "a count is '1E.99'"),
    ],
)
def test_a_bad_record_is_named(tmp_path, line, message):
    (tmp_path / "log").write_text(record() + line)
    with pytest.raises(SystemExit, match=f"log, line 2: {message}"):
        Criteo(tmp_path / "log", rows=10)


def test_a_bad_image_is_named(example):
    Path("data/cat").mkdir(parents=True)
    Image.effect_noise((64, 64), 50).save(path := Path("data/cat/a.png"))
    with pytest.raises(SystemExit, match="two or more"):
        example("resnet data")
    whole = path.read_bytes()
    for content, why in [(b"", "cannot identify"), (whole[:500], "truncated")]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=f"cannot read the image {path}: .*{why}"):
            example("unet data --device=cpu")


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "I;16"])
def test_images_read_the_same_in_any_mode(tmp_path, mode):
    grey = Image.new("L", (12, 8), 51)
    deep = Image.fromarray(np.array(grey, np.uint16) * 257)
    (deep if mode == "I;16" else grey.convert(mode)).save(tmp_path / "a.png")
    assert_close(images.read_image(tmp_path / "a.png", 4), torch.full((3, 4, 4), 0.2))


@pytest.mark.parametrize(
    ("name", "pixel"),
    [("a.pgm", np.uint16(51 * 257)), ("a.tif", np.float32(0.2)), ("a.jfif", np.uint8(51))],
)
def test_deep_images_and_rarer_suffixes(tmp_path, name, pixel):
    Image.fromarray(np.full((8, 8), pixel)).save(tmp_path / name)
    (tmp_path / "labels.h5").touch()
    assert_close(images.Folder(tmp_path, 4).batch(2)[0], torch.full((2, 3, 4, 4), 0.2))


@pytest.mark.parametrize("pixel", [np.int32(70_000), np.float32(255), np.float32("nan")])
def test_an_image_of_unknown_scale_is_named(tmp_path, pixel):
    Image.fromarray(np.full((8, 8), pixel)).save(tmp_path / "a.tif")
    with pytest.raises(SystemExit, match=r"a\.tif: .*which value is white"):
        images.read_image(tmp_path / "a.tif", 4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_an_icon_shows_on_its_transparent_ground(tmp_path, mode, ink):
    icon = Image.new("RGBA", (2, 2), (ink, ink, ink, 0))
    icon.putpixel((0, 0), (ink, ink, ink, 255))
    icon.convert(mode).save(tmp_path / "a.png")
    want = torch.tensor([[ink, 255 - ink], [255 - ink] * 2]) / 255
    assert_close(images.read_image(tmp_path / "a.png", 2), want.expand(3, 2, 2))
