"""Proximal policy optimisation on gymnasium's CartPole."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from . import scaled

WORLDS, HORIZON, EPOCHS, MINIBATCHES = 8, 128, 4, 4
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2


class Rollout(NamedTuple):
    """Each field starts with the dimensions (time, world)."""

    states: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    rewards: Tensor
    continues: Tensor


def _network(outputs: int) -> nn.Module:
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


@torch.no_grad()
def _play(
    worlds: Any, state: Tensor, actor: nn.Module, critic: nn.Module
) -> tuple[Rollout, Tensor]:
    moments = []
    for _ in range(HORIZON):
        policy, value = Categorical(logits=actor(state)), critic(state).squeeze(1)
        action = policy.sample()
        seen, reward, fell, timed_out, _ = worlds.step(action.cpu().numpy())
        following, reward, continues = (
            torch.as_tensor(array, dtype=torch.float32, device=state.device)
            for array in (seen, reward, ~(fell | timed_out))
        )
        moments.append((state, action, policy.log_prob(action), value, reward, continues))
        state = following
    return Rollout(*(torch.stack(field) for field in zip(*moments, strict=True))), state


@torch.no_grad()
def _advantages(rollout: Rollout, value_after: Tensor) -> Tensor:
    advantages, running = torch.zeros_like(rollout.rewards), torch.zeros_like(value_after)
    for t in reversed(range(HORIZON)):
        discount = DISCOUNT * rollout.continues[t]
        surprise = rollout.rewards[t] + discount * value_after - rollout.values[t]
        running = surprise + discount * SMOOTHING * running
        advantages[t], value_after = running, rollout.values[t]
    return advantages


def ppo(device: str, scale: float) -> list[float]:
    """The last loss of each update."""
    torch.manual_seed(0)
    actor, critic = _network(2).to(device), _network(1).to(device)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, 2.5e-4, eps=1e-5)
    worlds: Any = gymnasium.make_vec("CartPole-v1", WORLDS, vectorization_mode="sync")
    state = torch.as_tensor(worlds.reset(seed=0)[0], device=device)
    shuffling, losses = torch.Generator().manual_seed(0), []
    for _ in range(scaled(450, scale)):
        rollout, state = _play(worlds, state, actor, critic)
        advantages = _advantages(rollout, critic(state).squeeze(1))
        fields = (*rollout[:3], advantages, advantages + rollout.values)
        for _ in range(EPOCHS):
            order = torch.randperm(WORLDS * HORIZON, generator=shuffling).to(device)
            for rows in order.chunk(MINIBATCHES):
                states, actions, before, gain, returns = (x.flatten(0, 1)[rows] for x in fields)
                policy = Categorical(logits=actor(states))
                ratio = (policy.log_prob(actions) - before).exp()
                gain = (gain - gain.mean()) / (gain.std() + 1e-8)
                objective = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
                error = (critic(states).squeeze(1) - returns).square()
                loss = (0.5 * error - objective - 0.01 * policy.entropy()).mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 0.5)
                optimizer.step()
        losses.append(loss.item())
    worlds.close()
    return losses
