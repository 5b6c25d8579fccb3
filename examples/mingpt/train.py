"""Trains a character-level GPT on a text file, and prints a sample."""

from __future__ import annotations

import sys
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.common import text
from examples.common.flags import Flags, positive
from examples.common.loop import inference, report, train
from examples.mingpt.model import GPT

SIZES = {
    "tiny": {"layers": 3, "width": 96, "heads": 4},
    "124m": {"layers": 12, "width": 768, "heads": 12},
    "1.5b": {"layers": 48, "width": 1600, "heads": 25},
}


def main() -> None:
    flags = Flags("mingpt", __doc__, data=text.HELP, sizes=SIZES, steps=1200, batch=16, lr=3e-3)
    text.add_flags(flags, context=64, sample=400)
    for name in SIZES["tiny"]:
        flags.add_argument(f"--{name}", type=positive, help="in place of that of --size")
    options = flags.start()
    size = {name: getattr(options, name) or value for name, value in SIZES[options.size].items()}
    if size["width"] % size["heads"] != 0:
        flags.error("--width must be a multiple of --heads")

    data = text.read_text(options.data)
    tokenizer: text.Tokenizer
    if options.model:
        if size != SIZES[options.size]:
            flags.error("--model brings its own --layers, --width and --heads")
        from examples.mingpt import gpt2

        model, tokenizer = gpt2.load(options.model, options.context)
        alphabet = None
    else:
        tokenizer = text.Characters(data)
        model = GPT(len(tokenizer), options.context, size["layers"], size["width"], size["heads"])
        alphabet = tokenizer.alphabet
    corpus = text.Corpus(tokenizer.encode(data), options.context, options.data)
    prompt = corpus.prompt(tokenizer, options.prompt)

    train(model, model.loss, corpus.batch, options, alphabet=alphabet, **size)

    with inference(model, options):
        sample = list(islice(model.generate(prompt.to(options.device)), options.sample))
    text.show((options.prompt or "") + tokenizer.decode(sample))
    report(options)


if __name__ == "__main__":
    main()
