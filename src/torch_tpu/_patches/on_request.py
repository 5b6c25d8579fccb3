"""Patches that only one program or feature needs. It applies them, and a failure raises there."""

from typing import Any

from .patch import Patch, When

PATCHES: list[Patch] = []


def _declare(name: str, reason: str, *needs: str, **fields: Any) -> Patch:
    PATCHES.append(Patch(name, reason, needs=needs, when=When.ON_REQUEST, **fields))
    return PATCHES[-1]


JAX_WITHOUT_TPU = _declare(
    "jax_without_tpu",
    "Once Systole uses JAX, JAX does not ask the cloud's metadata server about an absent TPU",
    "jax._src.xla_bridge:register_backend_factory(name, factory, ..., fail_quietly, ...)",
    checked_with="jax 0.10.2",
)
PALLAS_WIDTHS = _declare(
    "pallas_widths",
    "A Pallas kernel in a `jax_op` with int64 inputs is traced in 32 bits, as Mosaic needs",
    "jax._src.pallas.pallas_call:_pallas_call(kernel, out_shape, ..., grid_spec, ...)",
    checked_with="jax 0.10.2",
)
TORCHTITAN_OLD_TORCH = _declare(
    "torchtitan_old_torch",
    "On torch 2.13, TorchTitan gets `dist.set_timeout`, and a backend whose FSDP works there",
    "torch.distributed:ProcessGroup.set_timeout",
    checked_with="torchtitan 0.3.0",
)
VLLM_PROMPTS = _declare(
    "vllm_prompts",
    "vLLM refuses a prompt with a token that the tokenizer has and the model lacks",
    "vllm.v1.engine.input_processor:InputProcessor._validate_model_input(self, ...)",
    checked_with="vllm 0.32.0",
)
VLLM_QUANTIZATION = _declare(
    "vllm_quantization",
    "vLLM builds a quantized model like any other, and Systole reads and multiplies its weights",
    "vllm.config:ModelConfig._verify_quantization(self)",
    checked_with="vllm 0.32.0",
)
VLLM_ADAPTERS = _declare(
    "vllm_adapters",
    "vLLM loads an adapter before it admits the request, so that a bad one fails only that",
    "vllm.v1.engine.async_llm:AsyncLLM.add_request"
    "(self, request_id, prompt, params, arrival_time, lora_request, ...)",
    "vllm.v1.engine.llm_engine:LLMEngine.add_request"
    "(self, request_id, prompt, params, arrival_time, lora_request, ...)",
    checked_with="vllm 0.32.0",
)
VLLM_IMAGES = _declare(
    "vllm_images",
    "vLLM answers 400 to an image that cannot be read, or is too narrow to scale",
    "vllm.multimodal.media.image:ImageMediaIO.load_bytes(self, data)",
    "vllm.multimodal.parse:MultiModalDataParser._parse_image_data(self, data)",
    checked_with="vllm 0.32.0",
)
SGLANG_HOOKS = _declare(
    "sglang_hooks",
    "SGLang gets our worker, collectives and checks of requests, through its registry of hooks",
    checked_with="sglang 0.5.21",
)
PREFLIGHT_GUARDS = _declare(
    "preflight_guards",
    "Under preflight, a script whose values are placeholders changes no file and uploads nothing",
)
PREFLIGHT_SHAPES = _declare(
    "preflight_shapes",
    "Under `--shapes-only`, weights that are loaded or copied take no memory",
    "torch:load(f, ..., mmap, ...)",
    "torch:TypedStorage._deepcopy(self, memo)",
)
PREFLIGHT_AGREEMENTS = _declare(
    "preflight_agreements",
    "Under `--shapes-only`, DDP's setup and gathered objects get the answers of identical ranks",
    "torch.distributed:_verify_params_across_processes",
    "torch.distributed:Reducer._rebuild_buckets",
    "torch.distributed:all_gather_object(object_list, obj, ...)",
    "torch.distributed:gather_object(obj, object_gather_list, ...)",
    "torch.distributed:scatter_object_list"
    "(scatter_object_output_list, scatter_object_input_list, ...)",
)
PREFLIGHT_RENDEZVOUS = _declare(
    "preflight_rendezvous",
    "Under preflight, `init_process_group` waits for none of the ranks that do not exist",
    "torch.distributed.rendezvous:_rendezvous_handlers",
)
