"""A script whose values are not real changes no file, and publishes nothing."""

import http.server
import sys
import threading

import pytest

from _systole.chips import Slice
from tests.preflight.support import script
from torch_tpu._preflight import command, landlock, mounts, uploads
from torch_tpu._preflight.trace import Job


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))

    def run(source):
        (scratch := tmp_path / "scratch").mkdir()
        chip = Slice.named("v6e-1"), [(0, [0, 0, 0])], "TPU v6 lite", 1 << 30
        job = Job(str(script(tmp_path, source)), [], *chip, True, None, scratch)
        return command._dry_run(job, sys.stdout)

    return run


WRITERS = """
    import ctypes, os, subprocess, safetensors.torch, torch
    weights = {"w": torch.ones(2, device="tpu") * 2}
    assert ctypes.CDLL(None).creat(b"model.pt", 0o600) < 0
    assert subprocess.run("echo zeros > model.pt; rm model.pt", shell=True).returncode != 0
    for path in ("model.pt", "hf/hub/model.pt"):
        torch.save(weights, path)
        safetensors.torch.save_file(weights, path)
        with open(path, "w") as file:
            file.write("zeros")
        assert open(path).read() == "zeros"
        os.remove(path)
"""


@pytest.mark.parametrize("missing", [landlock, pytest.param(mounts, marks=pytest.mark.slow)])
def test_no_writer_reaches_a_real_file(dry_run, tmp_path, monkeypatch, missing):
    monkeypatch.setattr(missing, "write_only_under", lambda _: False)
    (tmp_path / "hf/hub").mkdir(parents=True)
    files = [tmp_path / "model.pt", tmp_path / "hf/hub/model.pt"]
    for file in files:
        file.write_text("trained")
    try:
        trace = dry_run(WRITERS)
    except ValueError:
        pytest.skip(f"this system has only {missing.__name__}")
    assert trace.error is None
    assert [file.read_text() for file in files] == ["trained"] * 2


def test_a_script_that_cannot_be_held_back_does_not_run(dry_run, tmp_path, monkeypatch):
    for way in (landlock, mounts):
        monkeypatch.setattr(way, "write_only_under", lambda _: False)
    with pytest.raises(ValueError, match="neither Landlock"):
        dry_run("open('ran', 'w')")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def requests_to_the_hub(monkeypatch):
    """A Hub on loopback, which has one file."""
    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append((self.command, self.path))
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found = self.path.endswith(("/config.json", "/validate-yaml"))
            self.send_response(200 if found else 404)
            headers = {"ETag": '"1"', "X-Repo-Commit": "1" * 40, "Content-Length": "2"}
            for name, value in (
                headers | ({} if found else {"X-Error-Code": "EntryNotFound"})
            ).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"{}")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "none")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield requests
        server.shutdown()


PUSHERS = """
    import asyncio, os, subprocess, sys, urllib.request
    import aiohttp, huggingface_hub as hub, pytest, requests, torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    assert open(hub.hf_hub_download("me/base", "config.json")).read() == "{}"
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)).to("tpu")
    model.push_to_hub("me/model")
    model.save_pretrained("saved", push_to_hub=True)
    arguments = TrainingArguments("out", push_to_hub=True, hub_model_id="me/trained")
    Trainer(model, arguments).push_to_hub()
    file = {"path_or_fileobj": b"0", "path_in_repo": "a", "repo_id": "me/file"}
    hub.upload_file(**file, run_as_future=True).result()

    url = os.environ["HF_ENDPOINT"] + "/bucket/model.pt"
    async def put():
        async with aiohttp.ClientSession() as session:
            await session.put(url, data=b"0")
    for upload in (
        lambda: hub.delete_repo("me/model"),
        lambda: hub.batch_bucket_files("me/bucket", add=[(b"0", "model.pt")]),
        lambda: requests.put(url, b"0"),
        lambda: urllib.request.urlopen(urllib.request.Request(url, b"0", method="PUT")),
        lambda: asyncio.run(put()),
    ):
        with pytest.raises(Exception, match="preflight refuses"):
            upload()
    child = "import huggingface_hub as hub; hub.create_repo('me/child')"
    assert b"Offline" in subprocess.run([sys.executable, "-c", child], capture_output=True).stderr
"""


@pytest.mark.slow
def test_nothing_is_pushed_and_downloads_still_work(dry_run, requests_to_the_hub, tmp_path):
    trace = dry_run(PUSHERS)
    assert trace.error is None
    sent = {path for method, path in requests_to_the_hub if method not in ("GET", "HEAD")}
    assert sent <= {"/api/validate-yaml"}
    assert all(name in trace.notes[-1] for name in ("me/model", "saved", "me/trained", "me/file"))
    assert [file.read_text() for file in tmp_path.glob("hf/hub/*/snapshots/*/*")] == ["{}"]


@pytest.mark.parametrize(
    ("request_line", "stores"),
    [
        ("POST /api/models/me/model/commit/main", True),
        ("GET /api/models/me/model/xet-write-token/main", True),
        ("POST /upload/storage/v1/b/bucket/o?uploadType=media", True),
        ("POST /model.pt?uploads", True),
        ("POST /api/datasets/me/data/paths-info/main", False),
        ("POST /token", False),
    ],
)
def test_which_requests_store(request_line, stores):
    assert uploads._stores(*request_line.split()) == stores


def test_an_import_before_the_script_finds_a_temporary_folder(dry_run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import tempfile; folder = tempfile.gettempdir()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert not dry_run("import sitecustomize; assert sitecustomize.folder").error
