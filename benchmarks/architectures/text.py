"""Text and speech models from transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .network import Network, from_config, of_transformers

TOKENS = 128


def _tokens(model: Any, batch: int, length: int = TOKENS) -> Tensor:
    # The lowest ids are special tokens.
    return torch.randint(4, model.config.vocab_size, (batch, length))


def _encoder(kind: str, batch: int, **sizes: Any) -> Network:
    """Classifies sentences, of which all but the first are padded."""
    model = from_config("SequenceClassification", kind, **sizes)
    mask = torch.arange(TOKENS) < torch.linspace(TOKENS, TOKENS // 2, batch)[:, None]
    ids, labels = _tokens(model, batch) * mask, torch.randint(2, (batch,))
    return of_transformers(model, labels, input_ids=ids, attention_mask=mask.long())


def _decoder(kind: str, batch: int, **sizes: Any) -> Network:
    model = from_config("CausalLM", kind, use_cache=False, **sizes)
    ids = _tokens(model, batch)
    return of_transformers(model, ids, input_ids=ids)


def bert(batch: int = 2, layers: int = 6) -> Network:
    """An encoder: BERT-base."""
    return _encoder("bert", batch, num_hidden_layers=layers)


def deberta(batch: int = 2, layers: int = 12) -> Network:
    """An encoder with relative positions: DeBERTa-v3-xsmall."""
    return _encoder(
        "deberta-v2",
        batch,
        num_hidden_layers=layers,
        hidden_size=384,
        pooler_hidden_size=384,
        num_attention_heads=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )


def gpt2(batch: int = 2, layers: int = 3) -> Network:
    """A decoder with dropout: GPT-2."""
    return _decoder("gpt2", batch, n_layer=layers)


def smollm2(batch: int = 2, layers: int = 7) -> Network:
    """A decoder with grouped queries: SmolLM2-135M."""
    return _decoder(
        "llama",
        batch,
        num_hidden_layers=layers,
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )


def mamba(batch: int = 2, layers: int = 1) -> Network:
    """A state-space decoder: Mamba-130M."""
    return _decoder("mamba", batch, num_hidden_layers=layers)


def granite_moe(batch: int = 1, layers: int = 1) -> Network:
    """A decoder with 32 experts, of which a token takes 8: Granite-3.0-1B-A400M."""
    return _decoder(
        "granitemoe",
        batch,
        num_hidden_layers=layers,
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    )


def pythia_long(batch: int = 1, layers: int = 6) -> Network:
    """Long context: Pythia-14M, classifying 2,048 tokens."""
    model = from_config(
        "SequenceClassification",
        "gpt_neox",
        num_hidden_layers=layers,
        vocab_size=50304,
        hidden_size=128,
        intermediate_size=512,
        num_attention_heads=4,
        pad_token_id=0,
        use_cache=False,
    )
    return of_transformers(model, torch.randint(2, (batch,)), input_ids=_tokens(model, batch, 2048))


def t5(batch: int = 2, layers: int = 6) -> Network:
    """An encoder-decoder: T5-small, from 128 tokens to 32."""
    model = from_config("Seq2SeqLM", "t5", num_layers=layers, use_cache=False)
    ids, answer = _tokens(model, batch), _tokens(model, batch, 33)
    labels = answer[:, 1:].contiguous()
    return of_transformers(model, labels, input_ids=ids, decoder_input_ids=answer[:, :-1].clone())


def whisper(batch: int = 1, layers: int = 2) -> Network:
    """Speech to text: Whisper-tiny, from 30 s of sound to 32 tokens."""
    depths = {"encoder_layers": layers, "decoder_layers": layers}
    model = from_config("SpeechSeq2Seq", "whisper", use_cache=False, **depths)
    sound, text = torch.randn(batch, 80, 3000), _tokens(model, batch, 33)
    labels, before = text[:, 1:].contiguous(), text[:, :-1].clone()
    return of_transformers(model, labels, input_features=sound, decoder_input_ids=before)


def wav2vec2(batch: int = 1, layers: int = 12) -> Network:
    """Speech with CTC: wav2vec2-base on 2 s of sound. No layer is dropped, so steps are alike."""
    model = from_config("CTC", "wav2vec2", num_hidden_layers=layers, layerdrop=0.0)
    return of_transformers(model, _tokens(model, batch, 24), input_values=torch.randn(batch, 32000))
