"""Other architectures of transformers, shrunk and with random weights: outputs and gradients."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.integrations.support import on_each

SMALL = {
    32: "hidden_size d_model n_embd embedding_size moe_intermediate_size output_hidden_size",
    64: "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim ffn_dim ffn_hidden_size "
    "shared_expert_intermediate_size intermediate_size_mlp",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_local_experts "
    "num_experts n_routed_experts",
    8: "head_dim d_kv rotary_dim",
    128: "vocab_size",
    0: "pad_token_id bos_token_id decoder_start_token_id",
}
STAGES = {"depths": [1, 1], "num_stages": 2, "hidden_sizes": [16, 32], "image_size": 32}
WINDOWS = {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 16, "window_size": 4}
SOUND = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
ROUTING = {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "num_key_value_heads": 4}
TEXT = """albert bart big_bird bloom cohere convbert deberta-v2 electra falcon fnet gemma2
gemma3_text gpt_bigcode gpt_neox gpt_oss gptj granitemoe led lfm2 llama4_text longt5 mamba marian
mistral mixtral modernbert mpt olmo2 olmoe pegasus phi3 qwen2 qwen2_moe roformer starcoder2
switch_transformers"""
ARCHITECTURES = {
    **{name: {} for name in TEXT.split()},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "rwkv": {"use_cache": False, "attention_hidden_size": 32},
    "sew-d": SOUND | {"conv_dim": [16] * 13},
    "longformer": {"attention_window": 4, "pad_token_id": 0},
    "deepseek_v3": LATENT | ROUTING | {"v_head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    **{
        name: {"image_size": 32}
        for name in ["beit", "clip_vision_model", "deit", "siglip_vision_model"]
    },
    "convnext": STAGES,
    "convnextv2": STAGES,
    "regnet": STAGES | {"groups_width": 8},
    "bit": STAGES | {"num_groups": 4},
    "swin": WINDOWS | {"image_size": 32},
    "swinv2": WINDOWS | {"image_size": 32},
    "focalnet": {"image_size": 32, "depths": [1, 1, 1, 1], "embed_dim": 16},
    "poolformer": {"depths": [1] * 4, "hidden_sizes": [8] * 4},
    "segformer": {
        "depths": [1] * 4,
        "hidden_sizes": [8] * 4,
        "num_attention_heads": [1] * 4,
        "sr_ratios": [2, 2, 1, 1],
    },
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8] * 7},
    **dict.fromkeys(["hubert", "wavlm", "wav2vec2-conformer", "data2vec-audio"], SOUND),
}
QUICK = {"gemma2"}
COMPILED = "bart convnext deberta-v2 deepseek_v3 fnet gemma2 gpt_oss hubert mamba2 mobilevit swin"


def build(name):
    usual = transformers.AutoConfig.for_model(name)
    small = {usual.attribute_map.get(k, k): n for n, keys in SMALL.items() for k in keys.split()}
    sizes = {key: small[key] for key in small.keys() & usual.to_dict().keys()}
    config = transformers.AutoConfig.for_model(name, **sizes | ARCHITECTURES[name])
    return transformers.AutoModel.from_config(config).eval()


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 4000)}
    ids = torch.randint(3, 128, (2, 12))
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
    }
    return inputs | ({"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {})


def compare(name, wrap):
    def run(device):
        model = build(name).to(device)
        inputs = {key: value.to(device) for key, value in inputs_for(model).items()}
        output = (wrap(model) if device == "tpu" else model)(**inputs)[0]
        output.backward(torch.randn(output.shape).to(device))
        return output, [w * 0 if w.grad is None else w.grad for w in model.parameters()]

    (got, got_gradients), (want, want_gradients) = on_each(run)
    assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item())
    largest = max(gradient.abs().max().item() for gradient in want_gradients)
    assert_close(got_gradients, want_gradients, rtol=0, atol=1e-4 * largest)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in ARCHITECTURES]
)
def test_outputs_and_gradients_match(name):
    compare(name, lambda model: model)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED.split())
def test_they_match_when_compiled(name):
    torch.compiler.reset()
    compare(name, torch.compile)
