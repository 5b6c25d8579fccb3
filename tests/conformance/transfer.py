"""Copies of nested arguments that keep their strides and their sharing."""

import collections

import torch
from torch.utils._pytree import tree_leaves, tree_map


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _map(function, tree):
    return tree_map(function, tree, is_leaf=lambda node: isinstance(node, torch.Size))


def copy_to(tree, device, stay=()):
    """Leaves that name the CPU name `device` afterwards. Tensors in `stay` do not move."""
    dense = {id(t): t for t in tensors_in(tree) if t.layout == torch.strided}
    users = collections.Counter(t.untyped_storage().data_ptr() for t in dense.values())
    storages, copies = {}, {id(tensor): tensor for tensor in stay}

    def copy_tensor(tensor):
        if tensor.is_meta:
            return tensor
        if tensor.layout != torch.strided:
            return tensor.to(device, copy=True)
        storage = tensor.untyped_storage()
        plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        alone = users[storage.data_ptr()] == 1 and storage.nbytes() == tensor.nbytes
        if (plain and alone) or storage.nbytes() == 0:
            return tensor.to(device, copy=True)
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone().to(device=torch.device(device))
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copy.set_(
            storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch._C._set_conj(copy, tensor.is_conj())
        torch._C._set_neg(copy, tensor.is_neg())
        return copy

    def copy(leaf):
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in copies:
                copies[id(leaf)] = copy_tensor(leaf.detach()).requires_grad_(leaf.requires_grad)
            return copies[id(leaf)]
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    return _map(copy, tree)


def to_host(tree):
    return _map(lambda x: x.detach().cpu() if isinstance(x, torch.Tensor) else x, tree)


def in_double(tree):
    def widen(leaf):
        if isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex):
            return torch.complex128 if leaf.is_complex else torch.float64
        if isinstance(leaf, torch.Tensor):
            wide = leaf.detach().to(widen(leaf.dtype), copy=True)
            return wide.requires_grad_(leaf.requires_grad)
        return leaf

    return _map(widen, tree)
