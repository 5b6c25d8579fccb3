"""LLaVA through vLLM's server."""

import base64
import io

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image

from tools.servers import serving

from .support import WORDS, at_once, make_model, make_tokenizer

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("vllm")]
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    text = make_model(folder / "text", "llama", vocab_size=WORDS + 12).config
    tower = transformers.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=40,
        patch_size=8,
    )
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    place = {
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "image_seq_length": 25,
    }
    config = transformers.LlavaConfig(vision_config=tower, text_config=text, **place)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    scaler = transformers.CLIPImageProcessorPil(size={"shortest_edge": 40}, crop_size=40)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(
        scaler, tokenizer, patch_size=8, chat_template=TEMPLATE, **options
    )
    processor.save_pretrained(folder)
    # A step is shorter than an image, so chunks start and end inside them.
    with serving("vllm", folder, dtype="float32", sequences=4, step_tokens=16) as server:
        yield server, model, processor


def picture(seed, width=64, height=48):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def ask(server, parts, **extra):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        data = base64.b64encode(part if isinstance(part, bytes) else png(part)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return (
        server.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": list(map(content, parts))}],
            max_tokens=10,
            temperature=0,
            extra_body={"ignore_eos": True, "return_token_ids": True} | extra,
        )
        .choices[0]
        .token_ids
    )


def on_cpu(model, processor, parts):
    text = "".join(part if isinstance(part, str) else "<image>" for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    inputs = processor(images=images or None, text=text, return_tensors="pt")
    with torch.no_grad():
        made = model.generate(**inputs, max_new_tokens=10, do_sample=False, eos_token_id=[])
    return made[0, -10:].tolist()


def test_images_alone_and_among_texts(llava):
    server, model, processor = llava
    questions = [
        [picture(0), "What is it?"],
        [picture(1, 30, 90), "What is it?"],
        ["No image."],
        ["Compare ", picture(2), " with ", picture(0), picture(3, 200, 7)],
    ]
    expected, before = [on_cpu(model, processor, parts) for parts in questions], server.metrics()
    assert expected[0] != expected[1]
    for clients in (4, 1):
        assert at_once(lambda parts: ask(server, parts), questions, clients) == expected
    assert server.metrics()["compiles"] == before["compiles"]
    assert server.metrics()["fallbacks"] == {}


def test_a_bad_image_fails_alone(llava):
    server, model, processor = llava
    bad = [
        ([b"not an image"], {}, "image"),
        ([png(picture(4))[:-900]], {}, "image"),
        ([Image.new("1", (14000, 14000))], {}, "pixels"),
        ([Image.new("1", (1, 10**6))], {}, "Crop it"),
        ([picture(5)], {"mm_processor_kwargs": {"do_center_crop": False}}, "mm_processor_kwargs"),
        ([picture(6)] * 21, {}, "length"),
    ]
    for parts, extra, cause in bad:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, parts, **extra)
    assert ask(server, [picture(5)]) == on_cpu(model, processor, [picture(5)])
