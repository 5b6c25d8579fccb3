"""Trains a DLRM to predict clicks, and tests it on other records."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common.errors import attempt, fail
from examples.common.flags import Flags
from examples.common.loop import inference, report, train
from examples.dlrm.clicks import DENSE_FEATURES, Criteo, Simulated
from examples.dlrm.model import DLRM


class Size(NamedTuple):
    tables: int
    rows: int
    width: int
    bottom: tuple[int, ...]
    top: tuple[int, ...]


SIZES = {
    "tiny": Size(tables=6, rows=100, width=16, bottom=(64,), top=(64,)),
    "kaggle": Size(26, 1_000_000, 16, (512, 256, 64), (512, 256)),
    "terabyte": Size(26, 10_000_000, 64, (512, 256), (512, 512, 256)),
}
TEST_RECORDS = 4096


def read_weights(name: str) -> tuple[Size, dict[str, Tensor]]:
    """From a safetensors file, or from the model.safetensors of a folder or a Hub repository."""
    from safetensors.torch import load_file
    from transformers.utils import cached_file

    with attempt(f"load the model {name}"):
        path = name if Path(name).is_file() else cached_file(name, "model.safetensors")
        if path is None:
            raise FileNotFoundError("it has no model.safetensors")
        weights = load_file(path)

    def heights(part: str, stride: int) -> tuple[int, ...]:
        keys = (f"{part}.{stride * i}.weight" for i in range(len(weights)))
        return tuple(len(weights[key]) for key in keys if key in weights)

    tables, bottom, top = heights("tables", 1), heights("bottom", 2), heights("top", 2)
    if not (tables and bottom and top):
        fail(f"{name} is not the state_dict of this DLRM: it lacks the tables or the MLPs.")
    return Size(len(tables), tables[0], bottom[-1], bottom[:-1], top[:-1]), weights


def main() -> None:
    about = "a log in Criteo's format; default: simulated users"
    flags = Flags("dlrm", __doc__, data=about, sizes=SIZES, steps=600, batch=256, lr=1e-2)
    options = flags.start()
    size, weights = read_weights(options.model) if options.model else (SIZES[options.size], None)
    data = Criteo(options.data, size.rows) if options.data else Simulated(size.tables, size.rows)
    model = DLRM([size.rows] * data.tables, size.width, DENSE_FEATURES, size.bottom, size.top)
    if weights:
        with attempt(f"fit {options.model} to this data"):
            model.load_state_dict(weights)

    train(model, model.loss, data.batch, options, tables=data.tables)

    with inference(model, options):
        dense, ids, clicks = (part.to(options.device) for part in data.held_out(TEST_RECORDS))
        accuracy = ((model(dense, ids) > 0) == clicks).float().mean()
    print(
        f"accuracy {accuracy.item():.1%} on {TEST_RECORDS} held-out draws, "
        f"of which {clicks.mean().item():.1%} are clicks"
    )
    report(options)


if __name__ == "__main__":
    main()
