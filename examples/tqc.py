"""Truncated quantile critics (Kuznetsov et al., 2020), written from rlphase's public parts."""

import dataclasses

import common
import tensorflow as tf

import rlphase
from rlphase import EVAL, TRAIN, parts
from rlphase.optimizers import Adam


@dataclasses.dataclass(frozen=True, kw_only=True)
class TQCConfig(parts.ReplayConfig):
    critics: int = parts.setting(2, at_least=1)
    quantiles: int = parts.setting(25, at_least=1)
    dropped: int = parts.setting(2, at_least=0)  # The highest quantiles that a target leaves out, for each critic.


class TQC(rlphase.Agent[TQCConfig]):
    def __init__(self, observation_space, action_space, *, torso=None, config=None, seed=None):
        phases = rlphase.Phases(act=EVAL, next_action=EVAL, target=EVAL, loss=TRAIN, critic_in_actor_loss=EVAL)
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=phases)
        config = self.config
        self.size = parts.SquashedGaussianPolicy.action_size(action_space)
        self.actor_net = self.add_network("actor", torso, head=lambda: parts.LinearHead(2 * self.size, gain=0.1))
        self.critics = self.add_critics(
            "critic", torso, count=config.critics, head=lambda: parts.LinearHead(config.quantiles)
        )
        self.targets = self.add_target("target_critic", self.critics)
        self.log_temperature = self.add_variable("temperature", 0.0)
        self.add_optimizer("actor_optimizer", Adam(1e-3), self.actor_net)
        self.add_optimizer("critic_optimizer", Adam(1e-3), *self.critics)
        self.add_optimizer("temperature_optimizer", Adam(1e-3), self.log_temperature)
        self.sync = self.add_synchronization(*self.targets, tau=config.target_tau, every=config.target_sync_every)
        self.policy = parts.SquashedGaussianPolicy(
            self.actor_net, action_space, random_steps=config.warmup_steps, phase=self.phases.act
        )
        self.buffer = parts.ReplayBuffer(self.spec, config)

    def train_step(self, batch):
        config, phases, optimizers = self.config, self.phases, self.optimizers
        temperature = tf.exp(self.log_temperature)
        next_outputs = batch.forward_next(self.actor_net, phase=phases.next_action)
        next_actions, next_log_probs = self.policy.sample(next_outputs, batch.normal("next action", self.size))
        pooled = tf.concat(tf.unstack(self.targets.outputs(batch.forward_next, next_actions, phases.target), axis=1), 1)
        kept = tf.sort(pooled)[:, : config.critics * (config.quantiles - config.dropped)]
        soft_values = kept - temperature * next_log_probs[:, None]
        batch = batch.with_values(targets=batch.rewards[:, None] + batch.discounts[:, None] * soft_values)

        def critic_loss(batch, phase):
            losses = quantile_loss(self.critics.outputs(batch.forward, batch.actions, phase), batch["targets"])
            return batch.weighted(losses), {"errors": losses}

        def actor_loss(batch, phase):
            outputs = batch.forward(self.actor_net, phase=phase)
            actions, log_probs = self.policy.sample(outputs, batch.normal("action", self.size))
            quantiles = self.critics.outputs(batch.forward, actions, phases.critic_in_actor_loss)
            return temperature * log_probs - tf.reduce_mean(quantiles, axis=(1, 2)), {"log_probs": log_probs}

        critics = optimizers["critic_optimizer"].update(critic_loss, batch, phase=phases.loss)
        batch.prioritize(critics.outputs["errors"])
        self.sync.update()
        actor = optimizers["actor_optimizer"].update(actor_loss, batch, phase=phases.loss)
        entropy = -tf.reduce_mean(actor.outputs["log_probs"])
        optimizers["temperature_optimizer"].update(lambda *_: self.log_temperature * (entropy + self.size))
        return critics.metrics | {"actor_loss": actor.metrics["loss"], "entropy": entropy, "temperature": temperature}


def quantile_loss(quantiles, targets):
    """The quantile Huber loss `[B]` of `quantiles` `[B, critics, Q]` against `targets` `[B, K]`."""
    errors = targets[:, None, None, :] - quantiles[..., None]
    huber = tf.where(tf.abs(errors) <= 1.0, 0.5 * tf.square(errors), tf.abs(errors) - 0.5)
    levels = (tf.range(quantiles.shape[-1], dtype=tf.float32)[:, None] + 0.5) / quantiles.shape[-1]
    return tf.reduce_mean(tf.abs(levels - tf.cast(errors < 0, tf.float32)) * huber, axis=(1, 2, 3))


if __name__ == "__main__":
    args = common.parser(__doc__, env="Pendulum-v1", steps=15_000).parse_args()
    common.run(args, lambda env, seed: TQC(env.observation_space, env.action_space, seed=seed))
