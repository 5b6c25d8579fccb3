"""Leads SGLang's mixtures of experts to the serving core's."""

from typing import Any

from torch import Tensor

from ..._serving import experts
from ..._serving.engines import refuse


def route(_: Any, router: Any, hidden_states: Tensor, router_logits: Tensor, **more: Any) -> Any:
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    config = router.topk_config
    refuse(
        {
            "experts that are chosen in groups": config.use_grouped_topk,
            f"routing by {config.scoring_func}": config.scoring_func != "softmax",
            "this model's own routing": config.custom_routing_function
            or config.correction_bias is not None
            or config.routed_scaling_factor not in (None, 1)
            or config.num_fused_shared_experts
            or more.get("dynamic_expert_bias") is not None,
        }
    )
    chosen = experts.route(router_logits, config.top_k, config.renormalize)
    return StandardTopKOutput(*chosen, router_logits)


def mix(_: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    config = layer.moe_runner_config
    changes = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit, config.swiglu_limit
    refuse(
        {
            "experts with biases": layer.with_bias,
            "experts with no gate": not config.is_gated,
            "experts whose activation is clamped": any(x is not None for x in changes),
            "this model's own routing": config.apply_router_weight_on_input
            or config.no_combine
            or config.routed_scaling_factor not in (None, 1),
        }
    )
    x, (weights, chosen, _logits) = dispatch_output.hidden_states, dispatch_output.topk_output
    return StandardCombineInput(experts.mix(layer, x, weights, chosen, config.activation))


def add_shared(_: Any, x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> None:
    """Qwen2's shared expert has a gate of its own, for which SGLang has only a Triton kernel."""
    routed += (x @ gate[:, None]).sigmoid() * shared
