import json
import os
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import dataclass
from html.parser import HTMLParser

# At exact sizes, a test can tell which programs to expect.
SETTINGS = {
    "TORCH_TPU_FALLBACK": "silent",
    "TORCH_TPU_DYNAMIC_SHAPES": 0,
    "TORCH_TPU_PLATFORM": "cpu",
}


@dataclass
class Run:
    status: int
    out: str
    err: str
    peak_mib: float | None = None

    @property
    def report(self):
        assert self.out, self.err
        return json.loads(self.out)


def run(*arguments, cwd=None, **variables):
    """Runs Python. The peak memory is that of its largest process."""
    wrapper = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr); "
        "sys.exit(status)"
    )
    child = subprocess.run(
        [sys.executable, "-c", wrapper, sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (SETTINGS | variables).items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=3000,
    )
    *err, kib = child.stderr.splitlines()
    return Run(child.returncode, child.stdout, "\n".join(err), int(kib) / 1024)


def preflight(*arguments, target="v5e-1", **settings):
    return run("-m", "_systole.cli", "preflight", "--target", target, *arguments, **settings)


def script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source).lstrip())
    return folder / name


def line_of(path, fragment):
    """As a report starts to cite the line."""
    lines = path.read_text().splitlines()
    return f"{path.name}:{next(n for n, line in enumerate(lines, 1) if fragment in line)} "


def read_page(html):
    """Its tags and its text. It may refer to nothing outside."""
    tags, texts = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(html)
    return tags, "".join(texts)


def dumps_in(folder):
    """By the programs' numbers."""
    return {int(path.stem.rpartition("-")[2]): path.read_text() for path in folder.iterdir()}


def keys_in(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {archive.read(name) for name in archive.namelist() if name.endswith(".key")}
