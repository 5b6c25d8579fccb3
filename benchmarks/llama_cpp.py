"""llama.cpp's server, on the same weights in float32."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from tools.servers import Server, environment, free_port, running


def program() -> str | None:
    """The one that `make bench-serving` installs, or one on the path."""
    installed = Path(sys.prefix, "llama.cpp", "bin", "llama-server")
    return str(installed) if installed.exists() else shutil.which("llama-server")


def _words(folder: Path) -> list[str]:
    """It fails an answer that has half a character, so such tokens get another spelling."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    return [
        f"<part{token}>" if "\N{REPLACEMENT CHARACTER}" in tokenizer.decode([token]) else word
        for word, token in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    ]


def _convert(folder: Path, file: Path) -> None:
    """A Llama whose tokenizer splits as SmolLM's does."""
    import gguf

    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(_words(folder))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        # Its rotary embedding turns neighbours, where that of transformers turns a head's halves.
        if count := heads.get(name.split(".")[-2]):
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(folder: str, clients: int, length: int) -> Iterator[Server]:
    """Its cache keeps its default of float16, which is its faster one."""
    with tempfile.TemporaryDirectory() as scratch:
        file, port = Path(scratch, "model.gguf"), free_port()
        _convert(Path(folder), file)
        settings = {
            "--model": file,
            "--host": "127.0.0.1",
            "--port": port,
            "--threads": len(os.sched_getaffinity(0)),
            "--parallel": clients,
            "--ctx-size": clients * length,
        }
        command = [
            str(program()),
            "--offline",
            *(str(x) for pair in settings.items() for x in pair),
        ]
        with running("llama.cpp", command, port, environment()) as server:
            yield server
