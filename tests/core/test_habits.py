"""What users of other libraries try either works, or says what to do."""

import warnings

import numpy as np
import pytest

import rlphase
from rlphase.optimizers import Adam, Clip
from tests.kit import TWO, VECTOR, Wander, agent_values, identical, small


def test_an_assigned_learning_rate_holds_for_every_network_and_is_saved(tmp_path):
    agent = small("SAC", torso=list, critic_optimizer=Clip(Adam(0.5), 1.0))
    temperature_rate = agent.optimizers["temperature_optimizer"].learning_rate
    agent.learning_rate = 0.25
    agent.learning_rate /= 2
    agent.save(tmp_path / "agent.ckpt")
    expected = {"learning_rate": 0.125, "critic_learning_rate": 0.125, "temperature_learning_rate": temperature_rate}
    assert agent.registry.learning_rates(0) == expected
    assert rlphase.load(tmp_path / "agent.ckpt").registry.learning_rates(0) == expected


def test_an_assigned_seed_fixes_the_draws_from_then_on():
    first, second = small("DQN", torso=list, seed=1), small("DQN", torso=list, seed=5)
    for name, network in first.networks.items():
        network.set_weights(second.networks[name].get_weights())
    first.seed = 5
    for agent in (first, second):
        agent.train(Wander(), 12, progress=False)
    assert identical(agent_values(first), agent_values(second))


def test_the_config_and_its_settings_cannot_be_assigned_in_silence():
    agent = small("DQN", torso=list)
    with pytest.raises(AttributeError, match="rlphase.load"):
        agent.config = rlphase.DQNConfig()
    with pytest.warns(UserWarning, match=r"rlphase.load\(path, discount=value\)"):
        agent.discount = 0.5
    with pytest.warns(UserWarning, match="`discount`"):
        agent.gamma = 0.5
    agent.note = "mine"
    assert agent.note == "mine"


def test_an_agents_own_code_keeps_its_attributes():
    class Own(rlphase.DQN):
        def __init__(self, *spaces, seed=None, **arguments):
            self.seed = seed
            self.gamma = 0.5
            super().__init__(*spaces, seed=seed, optimizer=Adam(0.25), **arguments)
            self.config = self.config
            self.seed = seed
            self.learning_rate = 3.0

        def retune(self):
            self.config = rlphase.DQNConfig(double=False)

    with warnings.catch_warnings(action="error"):
        agent = Own(VECTOR, TWO, torso=list)
        agent.learning_rate = 4.0
        agent.retune()
    assert isinstance(agent.seed, int) and not agent.config.double
    assert (agent.gamma, agent.learning_rate, agent.optimizers["optimizer"].learning_rate) == (0.5, 4.0, 0.25)


@pytest.mark.parametrize(
    ("habit", "answer"),
    [
        (lambda agent: rlphase.PPO("MlpPolicy", Wander()), "env.observation_space"),
        (lambda agent: rlphase.PPO(VECTOR, TWO, gamma=0.9), "`discount`"),
        (lambda agent: rlphase.PPO(VECTOR, TWO, discount=0.9), r"config=PPOConfig\(discount="),
        (lambda agent: rlphase.DQNConfig(learning_rate=0.1), "Adam"),
        (lambda agent: rlphase.DQNConfig(discont=0.9), "Did you mean `discount`"),
        (lambda agent: agent.learn(10), "agent.train"),
        (lambda agent: agent.predict(np.zeros(3), deterministic=True), "agent.act"),
        (lambda agent: rlphase.evaluate(agent, Wander(), deterministic=True), "explore=True"),
    ],
)
def test_the_words_of_stable_baselines_are_answered(habit, answer):
    with pytest.raises((TypeError, AttributeError), match=answer):
        habit(small("DQN", torso=list))
