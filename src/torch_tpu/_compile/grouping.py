"""Divides an FX graph into runs of device ops, which can be captured, and calls on the host."""

import dataclasses
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._capture import LIBRARIES, is_ours, is_random
from .._control_flow import ops
from .._control_flow.body import is_pure
from .collectives import is_collective, is_wait

# A longer run of device ops is divided, since XLA's compiler might not return from it.
MOST_NODES = 4096
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclasses.dataclass
class Group:
    # None for the host.
    device: torch.device | None
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    # PyTorch traces attention's random key as a meta tensor.
    return [value for value in values if isinstance(value, torch.Tensor) and not value.is_meta]


def _can_be_captured(node: fx.Node) -> bool:
    op: Any = node.target
    if op in ops.BY_OPERATOR:
        bodies = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
        values = [operator.attrgetter(name)(node.graph.owning_module) for name in bodies]
        # A number among the results is the host's to compute.
        return all(is_pure(x) for x in values if isinstance(x, fx.GraphModule)) and all(
            x is None or isinstance(x, torch.Tensor) for x in tree_leaves(node.meta.get("val"))
        )
    if isinstance(op, torch._ops.HigherOrderOperator):
        return op.name() in ("flex_attention", "flex_attention_backward")
    if not isinstance(op, torch._ops.OpOverload) or not is_ours(op):
        return False
    # Indexing is tagged so for its masks. With one, its capture fails and it moves to the host.
    return not _NEEDS_DATA & set(op.tags) or op is torch.ops.aten.index.Tensor


def _device_of(node: fx.Node, with_collectives: bool) -> torch.device | None:
    """The device on which the node can be part of a program."""
    if not (_can_be_captured(node) or (with_collectives and is_collective(node))):
        return None
    operands = [x for x in _tensors(*node.all_input_nodes) if not (x.is_cpu and x.dim() == 0)]
    devices = {tensor.device for tensor in operands + _tensors(node)}
    if len(devices) != 1 or node.kwargs.get("generator") is not None:
        return None
    (device,) = devices
    return device if device.type == "tpu" else None


def _is_host_arithmetic(node: fx.Node) -> bool:
    """On sizes or CPU tensors, and with no op of the user's, which might do anything."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        known = op.namespace in LIBRARIES
    else:
        known = not isinstance(op, torch._ops.HigherOrderOperator)
    return known and all(tensor.is_cpu for tensor in _tensors(node, *node.all_input_nodes))


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _with_followers(node: fx.Node, device: torch.device | None) -> list[fx.Node]:
    """A tuple is taken apart where it is made, and a captured collective is waited for there."""
    members, is_waited_for = [node], device is not None and is_collective(node)
    # The list grows as it is read, since tuples nest and a result may be waited for twice.
    for member in members:
        members.extend(
            user
            for user in member.users
            if user.target is operator.getitem or (is_waited_for and is_wait(user))
        )
    return members


def groups(
    nodes: list[fx.Node], on_host: Collection[str] = (), with_collectives: bool = False
) -> list[Group]:
    """In the order to run them. The host's arithmetic moves aside, so that it splits no program."""
    done, early, current, late = [], Group(None), Group(None), Group(None)
    group_of: dict[fx.Node, Group] = {}
    for node in nodes:
        if node in group_of:
            continue
        device = None if node.name in on_host else _device_of(node, with_collectives)
        waits = any(group_of.get(source) is current for source in node.all_input_nodes)
        arithmetic = node.name not in on_host and _is_host_arithmetic(node)
        # The host's current group may draw from the CPU's generator, and draws keep their order.
        stays = _writes(node) or (current.device is None and is_random(node))
        continues = device == current.device and (device is None or len(current.nodes) < MOST_NODES)
        # AOTAutograd writes to inputs only at the end, once all has been computed.
        if arithmetic and node.target is torch.ops.aten.copy_.default and not node.users:
            group = late
        elif arithmetic and not waits and not stays:
            group = early
        elif continues or (arithmetic and not _tensors(node, *node.all_input_nodes)):
            group = current
        else:
            done += [early, current]
            early, current = Group(None), Group(device)
            group = current
        for member in _with_followers(node, device):
            group.nodes.append(member)
            group_of[member] = group
    return [group for group in (*done, early, current, late) if group.nodes]
