import numpy as np
import pytest
from gymnasium import spaces

from rlphase.optimizers import Adam
from tests.kit import TORQUE, Wander, identical, small, values

ZERO = np.zeros(3, np.float32)
EACH_STEP = {"warmup_steps": 0, "train_every": 1, "discount": 0.5}


def set_constant(network, value):
    network.set_weights([np.zeros(network.weights[0].shape), np.atleast_1d(value)])


@pytest.mark.parametrize("name", ["SAC", "TD3"])
@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 4), (True, 1)])
def test_critics_regress_on_the_lower_target(name, terminated, target):
    agent = small(name, torso=lambda: [], settings=EACH_STEP | ({"temperature": 1e-9} if name == "SAC" else {}))
    for key, value in {"critic_1": 0.0, "critic_2": 2.0, "target_critic_1": 10.0, "target_critic_2": 4.0}.items():
        set_constant(agent.networks[key], value)
    agent.observe(ZERO, [0.0], 1.0, ZERO, terminated=terminated)
    assert agent.update()["loss"] == pytest.approx((target**2 + (target - 2) ** 2) / 4)


def test_the_joined_pass_bootstraps_from_the_critics_without_a_gradient():
    agent = small("SAC", torso=lambda: [], settings=EACH_STEP | {"temperature": 1e-9, "joined_pass": True})
    assert list(agent.networks) == ["actor", "critic_1", "critic_2"]
    for key, value in {"critic_1": 6.0, "critic_2": 8.0}.items():
        set_constant(agent.networks[key], value)
    agent.observe(ZERO, [-0.5], 1.0, ZERO, terminated=False)
    metrics = agent.update()
    assert (metrics["loss"], metrics["gradient_norm"]) == pytest.approx(((2**2 + 4**2) / 4, np.hypot(1, 2)))


def test_the_soft_target_and_the_temperature_follow_the_entropy():
    agent = small("SAC", torso=lambda: [], settings=EACH_STEP | {"batch_size": 20_000, "temperature": 2.0})
    for key, network in agent.networks.items():
        set_constant(network, [0.0, -5.0] if key == "actor" else 0.0)
    agent.observe(ZERO, [0.0], 0.0, ZERO, terminated=False)
    metrics, entropy = agent.update(), 0.5 * np.log(2 * np.pi * np.e) - 5
    assert metrics["entropy"] == pytest.approx(entropy, abs=0.02)
    assert metrics["loss"] == pytest.approx((entropy**2 + 0.5) / 2, rel=0.02)  # -log p has variance 1/2.
    assert agent.registry.variables["temperature"][0].numpy() > np.log(2)


def test_the_actor_and_the_targets_wait_for_their_turn(mode):
    agent = small("TD3", mode=mode, torso=lambda: [], settings=EACH_STEP | {"policy_delay": 3})
    moves = {key: [] for key in ("actor", "critic_1", "target_critic_1")}
    for _ in range(6):
        before = {key: values(agent.networks[key].weights) for key in moves}
        agent.observe(ZERO + 1, [0.0], 1.0, ZERO, terminated=False)
        agent.update()
        for key in moves:
            moves[key].append(int(not identical(values(agent.networks[key].weights), before[key])))
    assert moves == {"actor": [0, 0, 1] * 2, "critic_1": [1] * 6, "target_critic_1": [0, 1] * 3}


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_best_action_is_learned_within_uneven_bounds(name):
    env, settings = (
        Wander(spaces.Discrete(1), TORQUE),
        EACH_STEP | {"warmup_steps": 50} | ({"temperature": 0.01} if name == "SAC" else {}),
    )
    agent = small(
        name,
        env,
        mode="graph",
        torso=lambda: [],
        actor_optimizer=Adam(0.03),
        critic_optimizer=Adam(0.03),
        settings=settings,
    )
    agent.train(env, 400, progress=False)
    assert 0.7 < agent.act(0)[0][0] <= 1


def test_a_delayed_actor_reports_only_its_own_updates():
    def entropies(**settings):
        frozen = Adam(0.0)
        agent = small("SAC", torso=list, actor_optimizer=frozen, settings={"train_every": 1, **settings})
        for _ in range(11):
            agent.observe(np.ones(3), agent.action_space.low, 0.0, np.ones(3), terminated=False)
            yield agent.update().get("entropy")

    every, delayed = list(entropies()), list(entropies(policy_delay=3))
    assert delayed[:10] == [None] * 10 and delayed[10] == pytest.approx(every[10])
