"""Which models take images, and the checks that keep a bad image from the worker."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from ..._serving.engines import refuse

# The processor scales an image's shorter side to the model's size before it crops the longer one.
_MOST_ASPECT_RATIO = 200


def pixel_shape(model: Any) -> tuple[int, int, int] | None:
    """None for a model of text alone."""
    if not model.is_multimodal_model:
        return None
    tower = getattr(model.hf_config, "vision_config", None)
    is_llava = model.architecture == "LlavaForConditionalGeneration"
    refuse(
        {
            f"multimodal models other than LLaVA ({model.architecture})": not is_llava,
            "Pixtral's vision tower": getattr(tower, "model_type", "") == "pixtral",
            "image embeddings (--enable-mm-embeds)": model.multimodal_config.enable_mm_embeds,
        }
    )
    if model.multimodal_config.get_limit_per_prompt("image") == 0:
        return None
    return 3, model.hf_config.vision_config.image_size, model.hf_config.vision_config.image_size


def check_pixels(prompt: Any, model: Any) -> None:
    """A request's `mm_processor_kwargs` can change their size. An image in vLLM's cache is None."""
    for item in filter(None, prompt.get("mm_kwargs", {}).get("image", ())):
        shape, wanted = tuple(item["pixel_values"].data.shape), pixel_shape(model)
        if shape != wanted:
            raise VLLMValidationError(
                f"The processor made an image of {shape}, and the model takes {wanted}. Leave its "
                "size out of mm_processor_kwargs."
            )


def as_the_requests_fault(decode: Any, reader: Any, data: bytes) -> Any:
    """vLLM answers some of Pillow's refusals with status 500."""
    try:
        return decode(reader, data)
    except Exception as error:
        raise VLLMValidationError(f"An image cannot be read: {error}") from None


def within_aspect_ratio(parse: Any, parser: Any, data: Any) -> Any:
    images = parse(parser, data)
    for number in range(len(images) if hasattr(images, "get_image_size") else 0):
        if images.get(number) is None:
            continue
        size = images.get_image_size(number)
        if max(size) > _MOST_ASPECT_RATIO * min(size):
            raise VLLMValidationError(
                f"An image has {size.width} x {size.height} pixels. Crop it, so that one side is "
                f"at most {_MOST_ASPECT_RATIO} times the other."
            )
    return images
