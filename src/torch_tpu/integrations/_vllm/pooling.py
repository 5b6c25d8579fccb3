"""Takes vLLM's poolers apart, since they slice by request and no program may."""

import types
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.pooler.seqwise import (
    ClassifierPoolerHead,
    CLSPool,
    EmbeddingPoolerHead,
    LastPool,
    MeanPool,
    SequencePooler,
)

from ..._serving.engines import refuse
from ..._serving.pooling import Head, Pooling

_POOLINGS = {CLSPool: Pooling.CLS, LastPool: Pooling.LAST, MeanPool: Pooling.MEAN}
_AS_IT_IS = types.SimpleNamespace(use_activation=False, dimensions=None)


def task_and_head(module: Any, config: Any) -> tuple[str, Head]:
    """A server has one task, which gives a vector for each text."""
    task = config.get_pooling_task(tuple(module.pooler.get_supported_tasks()))
    refuse({f"the pooling task {task}": task not in ("embed", "classify")})
    pooler = getattr(module.pooler, "poolers_by_task", {task: module.pooler})[task]
    heads: list[Any] = []
    while isinstance(pooler, SequencePooler):
        heads.insert(0, pooler.head)
        pooler = pooler.pooling
    is_known = all(type(head) in (ClassifierPoolerHead, EmbeddingPoolerHead) for head in heads)
    is_plain = heads and is_known and all(head.activation is None for head in heads[:-1])
    refuse(
        {f"the pooler of {type(module).__name__}": not is_plain or type(pooler) not in _POOLINGS}
    )

    def projection(vectors: Tensor) -> Tensor:
        requests = types.SimpleNamespace(pooling_params=[_AS_IT_IS] * len(vectors))
        for head in heads:
            vectors = head(vectors, requests)
        return vectors

    return task, Head(_POOLINGS[type(pooler)], projection, heads[-1].activation or Tensor.clone)
