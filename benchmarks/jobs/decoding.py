"""Decoding with transformers, where the tokens so far decide what runs next."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from . import scaled
from .sentences import story

SAMPLES_A_SECOND = 16_000


def _babble(draw: random.Random) -> Any:
    """Some seconds of vowels and pauses, in which Whisper hears a few words."""
    pieces = []
    for _ in range(draw.randint(12, 60)):
        seconds = np.arange(draw.randint(1600, 4800)) / SAMPLES_A_SECOND
        harmonics = draw.uniform(100, 160) * np.arange(1, 25)[:, None]
        formants = draw.uniform(300, 800), draw.uniform(900, 2300)
        strengths = sum(np.exp(-(((harmonics - formant) / 150) ** 2)) for formant in formants)
        vowel = (strengths * np.sin(2 * np.pi * harmonics * seconds)).sum(0)
        pieces.append(0.1 * vowel * np.hanning(len(seconds)) * (draw.random() < 0.8))
    return np.concatenate(pieces).astype(np.float32)


def whisper(device: str, scale: float) -> list[float]:
    """Each segment's start, and the characters of its text."""
    listen: Any = pipeline(
        "automatic-speech-recognition", "openai/whisper-tiny", device=device, dtype="float32"
    )
    draw, results = random.Random(0), []
    options = {"language": "en", "max_new_tokens": 48}
    for _ in range(scaled(36, scale, least=1)):
        heard = listen(_babble(draw), return_timestamps=True, generate_kwargs=options)
        for chunk in heard["chunks"]:
            results += [chunk["timestamp"][0], *map(ord, chunk["text"])]
    return results


def beam_search(device: str, scale: float) -> list[float]:
    """T5-small translates batches of four texts with four beams."""
    tokenizer: Any = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model: Any = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(device)
    draw, tokens = random.Random(0), []
    for _ in range(scaled(40, scale, least=1)):
        texts = [f"translate English to German: {story(draw, 3)}" for _ in range(4)]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        tokens += model.generate(**batch, num_beams=4, max_new_tokens=64).flatten().tolist()
    return tokens
