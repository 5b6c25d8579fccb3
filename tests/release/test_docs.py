"""The docs' Python runs, and their links lead somewhere."""

import os
import re

import pytest
import torch

from tests.distributed.ranks import alone, results
from tests.support import PROJECT

PAGES = {path.name: path for path in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md"))}
# What a page's snippets take for granted.
GIVEN = """
import torch
from torch import nn
class Model(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()
model, head = Model(4, 2).to("tpu"), nn.Linear(4, 9).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = example = hidden = tokens = torch.ones(3, 4).to("tpu")
batches = loader = [batch] * 2
labels = torch.arange(3).to("tpu")
"""
# These have tests of their own, below and in tests/serving.
APART = {"distributed.md", "from-cuda.md", "models.md", "serving.md"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def run_page(page, folder, given=GIVEN):
    """Runs the page's blocks in order, and returns how many programs they launched."""
    os.chdir(folder)
    names = {"__name__": "__main__"}
    exec(given, names)
    before = torch.tpu.metrics()["launches"]
    for block in blocks(page):
        exec(block, names)
    torch.tpu.synchronize()
    return torch.tpu.metrics()["launches"] - before


@pytest.mark.parametrize("page", sorted(x for x in PAGES.keys() - APART if blocks(x)))
def test_a_pages_code_runs(page, tmp_path):
    platform = "simulated" if page == "simulated-tpu.md" else "cpu"
    alone(run_page, page, tmp_path, TORCH_TPU_PLATFORM=platform)


def test_the_code_for_several_ranks_runs(tmp_path):
    given = "import torch\nloader = [torch.ones(3, 4)]"
    assert all(results(run_page, 2, "distributed.md", tmp_path, given))


@pytest.mark.slow
def test_the_libraries_code_runs(tmp_path):
    assert alone(run_page, "models.md", tmp_path, "") > 0


def test_the_short_example_is_whole_and_learns(python):
    script = PROJECT / "examples/minimal.py"
    assert blocks("from-cuda.md") == [script.read_text()]
    assert float(python([script]).split("accuracy ")[1]) > 0.9


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES.values(), PROJECT / "examples/quickstart.ipynb"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert not broken
