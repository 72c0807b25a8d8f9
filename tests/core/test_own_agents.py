"""What the author of an agent, or of a subclass of one, builds with."""

import dataclasses
import warnings

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL, EXPLORE, TRAIN, Phases, parts
from rlphase.optimizers import Adam, LineSearch, MultiStep, Plus, Subsample
from rlphase.schedules import Linear, Rate
from tests.kit import OFF_POLICY, ON_POLICY, TORQUE, TWO, VECTOR, Counting, Wander, identical, layers, small, values


def tiny():
    return layers.Dense(4)


class Probe(rlphase.Agent[parts.ReplayConfig]):
    """Calls `step(agent, batch)` as its update."""

    def __init__(self, step, action_space=TWO, *, buffer=None, phases=None, seed=0, **settings):
        config = parts.ReplayConfig(**{**OFF_POLICY, "compile": "eager", **settings})
        super().__init__(VECTOR, action_space, config=config, seed=seed, phases=phases or Phases(loss=TRAIN))
        self.step = step
        self.net = self.add_network("actor", tiny, head=lambda: parts.DistributionPolicy.head(action_space))
        self.policy = parts.DistributionPolicy(self.net, action_space)
        self.buffer = buffer(self.spec) if buffer else parts.ReplayBuffer(self.spec, config)

    def train_step(self, batch):
        return self.step(self, batch)


def batches_of(env, steps=12, **options):
    seen = []
    Probe(lambda _, batch: seen.append(batch), env.action_space, **options).train(env, steps, progress=False)
    return seen


def test_passes_have_names_of_their_own_which_a_user_may_set_but_not_misspell(tmp_path):
    def step(agent, batch):
        batch.forward(agent.net, phase=agent.phases.value)

    agent = Probe(step, phases=Phases(value=EVAL, unused=TRAIN))
    assert agent.passes() == [("act", "actor", EVAL), ("value", "actor", EVAL)]
    with pytest.raises(AttributeError, match="no `valeu` pass"):
        _ = agent.phases.valeu
    with pytest.raises(ValueError, match="no `traget` pass.*act, next_action, target, loss"):
        small("DQN", settings={"phases": Phases(traget=EVAL)})
    assert Phases(value=EXPLORE) == Phases(value=EXPLORE, act=None) != Phases(value=EVAL)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("DQN", {"double": False}, {"act": "online", "target": "target", "loss": "online"}),
        ("PPO", {}, {"act": "actor", "target": "critic", "loss": "critic"}),
        (
            "TD3",
            {},
            {
                "act": "actor",
                "next_action": "target_actor",
                "target": "target_critic_1, target_critic_2",
                "loss": "critic_1, critic_2, actor",
                "critic_in_actor_loss": "critic_1",
            },
        ),
    ],
)
def test_the_summary_lists_the_passes_that_the_update_makes_and_changes_nothing(name, settings, expected):
    agent = small(name, torso=tiny, settings=settings)
    before = values([weight for network in agent.networks.values() for weight in network.weights])
    assert {name: networks for name, networks, _ in agent.passes()} == expected
    assert identical(before, values([weight for network in agent.networks.values() for weight in network.weights]))
    next(iter(agent.optimizers.values())).learning_rate = Linear(1e-3, 0.0, 10)  # Nothing counts as compiled yet.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked(parts.ReplayConfig):
    batch_size: int = 7
    expectile: float = parts.setting(0.7, above=0, at_most=1)
    weight: Rate | None = parts.setting(None, at_least=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"n_step": 2.0}, "whole number"),
        ({"expectile": 0}, "above 0 and at most 1"),
        ({"expectile": None}, "must be a number"),
        ({"weight": Linear(1.0, -1.0, 5)}, "at least 0"),
    ],
)
def test_a_declared_setting_is_checked_also_under_another_default(settings, words):
    assert Checked(weight=Linear(1.0, 0.0, 5)).batch_size == 7
    with pytest.raises((ValueError, TypeError), match=words):
        Checked(**settings)


def test_terminated_tells_a_termination_from_a_time_out_also_without_discounting():
    (batch,) = batches_of(Counting(2), discount=0.0, batch_size=64)
    _, episode, time = batch.observations.numpy().T
    assert batch.terminated.numpy().tolist() == ((time == 1) & (episode % 2 == 0)).tolist()
    assert batch.terminated.numpy().any()


def test_noise_is_new_for_each_update_name_and_seed_and_else_the_same():
    def draws(**options):
        seen = []

        def step(_, batch):
            seen.append([batch.normal(name, 50).numpy() for name in "aab"])

        Probe(step, updates_per_train=2, **options).train(Wander(), 12, progress=False)
        return np.array(seen)

    found = draws()
    assert found.shape == (2, 3, 8, 50) and abs(found.mean()) < 0.1 and 0.9 < found.std() < 1.1
    assert np.array_equal(found, draws()) and np.array_equal(found[:, 0], found[:, 1])
    for other in (found[0, 2], found[1, 0], draws(seed=1)[0, 0]):
        assert abs(np.corrcoef(found[0, 0].ravel(), other.ravel())[0, 1]) < 0.2


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3]), spaces.Tuple([TORQUE, spaces.Discrete(3)])]
)
def test_a_critic_takes_discrete_actions_as_one_hots(space):
    seen = []
    agent = Probe(lambda _, batch: seen.append((batch, critics.outputs(batch.forward, batch.actions, EVAL))), space)
    critics = agent.add_critics("critic", lambda: layers.Activation("linear"), count=3, head=list)
    env = Wander(action_space=space)
    env.step = lambda action: (VECTOR.sample(), 0.0, False, False, {})
    agent.train(env, 12, progress=False)
    batch, outputs = seen[0]
    actions = batch.actions.numpy().reshape(8, -1)
    last_one_hot = np.eye(3)[actions[:, -1].astype(int)]
    assert list(agent.networks)[1:] == ["critic_1", "critic_2", "critic_3"] and outputs.shape[:2] == (8, 3)
    assert np.array_equal(outputs[:, 2, -3:], last_one_hot) and np.array_equal(outputs[:, 0, :3], batch.observations)


class Latest(parts.Buffer):
    """Hands out each four steps once."""

    discount = 0.5

    def __init__(self, spec):
        self.spec = spec
        self.waiting = []
        self.errors = []

    def add(self, transitions):
        self.waiting.append(transitions)

    @property
    def updates_due(self):
        return len(self.waiting) // 4

    def sample(self, generator, steps, rewards=None):
        transitions, self.waiting = parts.Transitions.join(self.waiting), []
        return parts.Sample.of(
            self.spec, transitions, self.discount, weights=[1, 2, 3, 4], prioritize=self.errors.append
        )


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_buffer_of_ones_own(mode, tmp_path):
    def step(agent, batch):
        batch.prioritize(-batch.weighted(batch.rewards + batch.discounts))
        return {"oldest_frame": batch.observations[:, 2]}

    agent = Probe(step, buffer=Latest, frame_stack=2, compile=mode)
    history = agent.train(Counting(4), 8, progress=False)
    # Rewards are 1 to 4. The first episode terminates, and the second times out.
    assert np.array_equal(agent.buffer.errors, [[1.5, 5, 10.5, 16], [1.5, 5, 10.5, 18]])
    assert (agent.updates, history[-1]["oldest_frame"]) == (2, (0 + 0 + 1 + 2) / 4)
    with pytest.warns(UserWarning, match="Latest does not define `contents`"):
        agent.save(tmp_path / "own.ckpt")
    agent.restore(tmp_path / "own.ckpt")
    assert agent.passes() == [("loss", "", TRAIN)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Adam(0.5),
        lambda: Subsample(Adam(0.5), 0.5),
        lambda: MultiStep(Adam(0.5), 3),
        lambda: LineSearch(Adam(0.5)),
        lambda: Plus(Subsample(Adam(0.5), 0.5), Adam(0.5)),
    ],
)
def test_further_outputs_are_those_of_the_whole_batch_before_the_step(make):
    weight, optimizer = tf.Variable(2.0), make()

    def loss(batch, phase):
        return tf.square(weight * batch), {"products": weight * batch}

    @tf.function(autograph=False)
    def step():
        update = optimizer.update(loss, tf.constant([1.0, 2.0, 3.0, 4.0]), variables=[weight])
        deltas, _ = update
        return deltas[0], update.outputs["products"]

    delta, products = step()
    assert delta < 0 and products.numpy().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_losses_of_sac_and_td3_can_be_overridden(name):
    class Constant(getattr(rlphase, name)):
        def critic_loss(self, values, targets, batch):
            return 0 * super().critic_loss(values, targets, batch) + 3

        def actor_loss(self, *arguments):
            return 0 * super().actor_loss(*arguments) + 5

    config = Constant.config_class(**OFF_POLICY, compile="eager")
    row = Constant(VECTOR, TORQUE, torso=tiny, config=config).train(Wander(action_space=TORQUE), 16, progress=False)[-1]
    assert (row["loss"], row["actor_loss"]) == (3, 5)


class Auxiliary(rlphase.PPO):
    def __init__(self, phase=TRAIN, *, mode="eager", own_optimizer=False, fixed=False, **options):
        super().__init__(VECTOR, TWO, torso=tiny, config=rlphase.PPOConfig(**ON_POLICY, compile=mode), seed=0)
        self.head = self.add_network("aux", lambda: layers.Dense(3), **options)
        if own_optimizer:
            self.add_optimizer("aux_optimizer", Adam(), self.head)
        self.phase, self.fixed = phase, fixed

    def actor_loss(self, policy, batch):
        predicted = batch.forward(self.head, phase=self.phase)
        errors = (tf.stop_gradient(predicted) if self.fixed else predicted) - batch.next_observations
        return super().actor_loss(policy, batch) + tf.reduce_mean(errors**2, -1)


def test_a_network_in_an_overridden_loss_trains_with_that_losss_optimizer(tmp_path):
    agent = Auxiliary(trained_by="actor_optimizer")
    before = values(agent.head.weights)
    agent.train(Wander(), 16, progress=False)
    assert not identical(before, values(agent.head.weights))
    agent.save(tmp_path / "aux.ckpt")
    Auxiliary(trained_by="actor_optimizer").restore(tmp_path / "aux.ckpt")


def test_a_network_that_a_loss_needs_but_nothing_trains_is_named():
    for agent in (Auxiliary(), Auxiliary(mode="graph", own_optimizer=True)):
        with pytest.raises(ValueError, match="'aux'.*trained_by"):
            agent.train(Wander(), 16, progress=False)
    with pytest.warns(UserWarning, match="'aux'.*stop_gradient") as caught:  # It may be a teacher.
        Auxiliary(EVAL).train(Wander(), 32, progress=False)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        Auxiliary(fixed=True).train(Wander(), 16, progress=False)


def test_two_metrics_of_one_name_stay_apart_but_one_place_may_report_often():
    def step(agent, batch):
        for value in (1.0, 3.0):
            agent.report({"loss": value})
        return {"loss": 10.0}

    with pytest.warns(UserWarning, match="'loss'.*'loss_2'"):
        row = Probe(step).train(Wander(), 16, progress=False)[-1]
    assert (row["loss"], row["loss_2"]) == (2, 10)


def test_a_loop_of_ones_own_can_report():
    class Reporting(Probe):
        def train_loop(self, collector):
            for transitions in collector:
                self.record(transitions)
                self.report({"reward": transitions.rewards})
                self.update()

    assert Reporting(lambda *_: None).train(Counting(3), 12, progress=False)[-1]["reward"] == 2


def test_every_counts_rollouts_in_train_step_and_minibatches_inside_them():
    fired = []

    def step(agent, rollout):
        agent.clock.every(2, lambda: fired.append("rollout"))
        rollout.for_each_minibatch(lambda _: agent.clock.every(3, lambda: fired.append("minibatch")))

    Probe(step, buffer=lambda spec: parts.RolloutBuffer(spec, size=8, batch_size=2)).train(Wander(), 32, progress=False)
    # 16 minibatches, of which every third fires: one in each of the first two rollouts, then two, and then one.
    assert fired == ["minibatch", "rollout", "minibatch", "minibatch", "minibatch", "rollout", "minibatch"]


@pytest.mark.parametrize("name", ["DQN", "GAIL"])
def test_a_policy_that_is_assigned_acts_from_the_next_step(name):
    class Left(parts.EpsilonGreedy):
        def choose(self, outputs, masks, noise):
            return 0 * super().choose(outputs, masks, noise)

    taken = []
    env = gym.wrappers.TransformAction(Wander(), lambda action: taken.append(int(action)) or action, TWO)
    dqn = small("DQN", torso=tiny, mode="graph", settings={"epsilon": 1.0})
    agent = dqn if name == "DQN" else small("GAIL", torso=tiny, learner=dqn)
    agent.train(env, 12, progress=False)
    agent.policy = Left(agent.networks["online"], 0.0)
    agent.train(env, 12, progress=False)
    assert any(taken[:12]) and not any(taken[12:]) and dqn.policy is agent.policy


@pytest.mark.parametrize("space", [spaces.Box(0, np.inf, (1,)), spaces.Discrete(5), spaces.Tuple([TORQUE, TWO])])
def test_the_bounded_policies_refuse_other_spaces(space):
    network = rlphase.as_network(tiny())
    for make in (parts.SquashedGaussianPolicy, lambda *given: parts.DeterministicPolicy(*given, 0.1)):
        with pytest.raises(ValueError, match="needs (bounded|continuous) actions"):
            make(network, space)
