"""Leads vLLM's mixtures of experts to the serving core's."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..._serving import experts
from ..._serving.engines import refuse


@MoERunner.register_oot
class TpuMoERunner(MoERunner):
    """vLLM's class adds the shared experts' part, and sums over the ranks."""

    def _select_forward(self) -> Any:
        layer = self.routed_experts
        changes = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        refuse(
            {
                "experts that are chosen in groups": layer.use_grouped_topk,
                f"routing by {layer.scoring_func}": layer.scoring_func != "softmax",
                "this model's own routing": layer.custom_routing_function
                or layer.e_score_correction_bias is not None
                or layer.routed_scaling_factor != 1
                or layer.apply_router_weight_on_input
                or self.shared_expert_gate is not None
                or type(self.router).__name__ != "FusedTopKRouter",
                "experts with biases": self.moe_config.has_bias,
                "experts whose activation is clamped": changes != (None, None, None),
            }
        )
        return self._mix

    def _mix(self, x: Tensor, logits: Tensor, shared_input: Tensor | None, *_: Any) -> Any:
        layer = self.routed_experts
        if self.gate is not None:
            logits, _bias = self.gate(x)
        weights, chosen = experts.route(logits, layer.top_k, layer.renormalize)
        mixed = experts.mix(layer, x, weights, chosen, layer.activation.value)
        shared = self.shared_experts
        return mixed if shared is None else (shared._layer(shared_input), mixed)
