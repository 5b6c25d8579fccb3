"""`torch.tpu.ops`: a loss that holds no logits, and the ops of Google's backend."""

# Whatever is imported here is a member.
# ruff: noqa: F401

import torch.nn.functional as _F

from . import _google_ops
from ._google_ops import (
    align_jagged_to_multiple,
    all_gather_dim,
    optimization_barrier,
    ragged_all_to_all,
    ragged_dot,
    ragged_dot_weight_grad,
    recv,
    reduce_scatter_dim,
    send,
    splash_sdpa,
    strip_jagged_padding,
)
from ._linear_loss import linear_cross_entropy

max_pool1d, max_pool1d_backward = _google_ops.pooling(_F.max_pool1d)
max_pool2d, max_pool2d_backward = _google_ops.pooling(_F.max_pool2d)
max_pool3d, max_pool3d_backward = _google_ops.pooling(_F.max_pool3d)

_SPARSE_CORE = (
    "sparse_dense_matmul",
    "sparse_dense_matmul_activation_unstack",
    "sparse_dense_matmul_grad_with_adagrad",
    "sparse_dense_matmul_grad_with_adam",
    "sparse_dense_matmul_grad_with_sgd",
    "sparse_dense_matmul_gradient_stack",
    "sparse_gather",
    "sparse_gather_backward",
    "sparse_iota",
    "sparse_map_row",
)
globals().update({name: _google_ops.needing_sparse_core(name) for name in _SPARSE_CORE})

__all__ = [name for name in dir() if not name.startswith("_")]
