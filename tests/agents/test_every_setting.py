"""Every setting of every config has an effect: two short runs that differ in it alone end with other weights.

A new agent or setting joins by itself. A flag is flipped, and a number is doubled or halved. Any other setting, and
one that matters only together with others, needs an entry in `PROBES`.
"""

import dataclasses
import functools
import inspect
import typing

import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, Phases
from rlphase.optimizers import Adam
from rlphase.schedules import Linear
from tests import kit
from tests.buffers.kit import ladder

AGENTS = [name for name in kit.AGENTS if name in rlphase.__all__]

# Each run has one update, unless a probe asks for more steps.
SHORT_RUN = 12
SHORT_REPLAY = {"warmup_steps": 8, "train_every": 4, "target_sync_every": 1, "target_tau": 0.5, "policy_delay": 1}
SHORT_ROLLOUT = {"train_every": 12, "batch_size": 12}
SHORT_IMITATION = {"train_every": 12, "batch_size": 8}


@pytest.fixture
def seeded():
    """Each agent here has its own seed. Setting the global one would empty TensorFlow's caches, which slows a test."""


class Torso(rlphase.Network):
    """It has no weights, which makes it quick, and its outputs depend on the phase."""

    def call(self, inputs, state, *, phase):
        return inputs * (0.5 if phase.training else 1.0), state


class Probe:
    """Two values of a setting that must lead to other weights.

    Args:
        values: those two. With one, the other is that of the short run. With none, they follow from the type.
        steps: the length of the runs. A setting that shapes the networks needs none.
        env: makes their env, in place of the usual one.
        arguments: for the agent's constructor.
        settings: others that the setting needs in order to matter.
    """

    def __init__(self, *values, steps=SHORT_RUN, env=None, arguments=None, **settings):
        self.values = values
        self.steps = steps
        self.env = env
        self.arguments = arguments or {}
        self.settings = settings


RECURRENT = {"torso": kit.StepCounter}
PROBES = {
    "phases": Probe(Phases(loss=EVAL)),
    "replay_capacity": Probe(8),
    "warmup_steps": Probe(4),
    "train_every": Probe(2),
    "n_step": Probe(1, 3, cut_returns=False),
    "n_step_recent": Probe(None, 2, n_step=3, cut_returns=False),
    "prioritized": Probe(steps=16),
    "priority_alpha": Probe(steps=16, prioritized=True),
    "priority_beta": Probe(steps=16, prioritized=True),
    "sequence_length": Probe(1, 2, arguments=RECURRENT, n_step=1, burn_in=0),
    "burn_in": Probe(0, 2, arguments=RECURRENT, n_step=1, sequence_length=2),
    "hindsight": Probe(env=ladder, arguments={"torso": list}),
    "epsilon": Probe(0.0),
    "double": Probe(steps=20, target_sync_every=10, n_step=1, batch_size=32),
    "target_entropy": Probe(5.0),
    "target_noise_clip": Probe(0.01),
    "PPO.normalize_observations": Probe(steps=24),
    "PPO.train_every": Probe(4, 8, batch_size=4),
    "PPO.batch_size": Probe(6),
    "PPO.sequence_length": Probe(1, 4, arguments=RECURRENT, batch_size=4),
    "clip": Probe(0.0, 10.0, epochs=2),
    "target_kl": Probe(1e-6, 10.0, epochs=2),
    "value_weight": Probe(arguments={"shared_torso": True, "critic_optimizer": None}),
    "learning_rate": Probe(arguments={"actor_optimizer": None, "critic_optimizer": None}),
    "blocks": Probe(1, 2, steps=0, arguments={"torso": None}, actor_width=2, critic_width=2),
    "actor_width": Probe(2, 3, steps=0, arguments={"torso": None, "critic_torso": Torso}, blocks=1),
    "critic_width": Probe(2, 3, steps=0, arguments={"torso": None, "actor_torso": Torso}, blocks=1),
    "GAIL.train_every": Probe(6, steps=24),
    "past_share": Probe(steps=24),
    "reward_form": Probe(tf.nn.softplus),
}
"""By the name of a setting, or for one agent by "<agent>.<setting>"."""

OF_EVERY_AGENT = {"normalize_observations", "frame_stack"}
OF_A_REPLAY = {"batch_size", "replay_capacity", "train_every", "updates_per_train", "n_step", "priority_alpha"}
OF_A_REPLAY |= {"prioritized", "priority_beta", "sequence_length", "burn_in", "hindsight", "normalize_rewards"}
OF_A_REPLAY |= {"n_step_recent"}
OF_A_ROLLOUT = {"batch_size", "train_every", "epochs", "normalize_rewards", "sequence_length"}
OF_A_DISCRIMINATOR = {"normalize_observations", "batch_size", "train_every", "updates_per_train", "absorbing_states"}
"""One part reads these, whichever agent has it, so one agent stands for all. That each agent hands its config to its
buffer is shown by `discount`."""


def config_class(name):
    return getattr(rlphase, name).config_class


def settings_of(config):
    return [field.name for field in dataclasses.fields(config)]


def probed_elsewhere(name):
    """The settings of an agent that a run of another agent probes, or a test of their own below."""
    agent = getattr(rlphase, name)
    own_tests = {"compile", "act_with"}
    if name in ("DQN", "PPO"):
        return own_tests
    if name in kit.IMITATORS:
        return own_tests | {"frame_stack"} | (OF_A_DISCRIMINATOR if name != "GAIL" else set())
    if (base := agent.__base__.__name__) in AGENTS:
        return set(settings_of(config_class(base))) - {"discount"}
    is_on_policy = issubclass(agent.config_class, rlphase.parts.RolloutConfig)
    return own_tests | OF_EVERY_AGENT | (OF_A_ROLLOUT if is_on_policy else OF_A_REPLAY)


def env_of(name, probe):
    return probe.env() if probe.env else kit.env_for(name)


def build(name, probe, **settings):
    config = config_class(name)
    # The first step of the usual Adam has only the gradient's sign. With so large an epsilon it has its size too.
    optimizers = [each for each in inspect.signature(getattr(rlphase, name)).parameters if each.endswith("optimizer")]
    arguments = {each: Adam(10.0, epsilon=1.0) for each in optimizers if (name, each) != ("TRPO", "actor_optimizer")}
    if name in kit.IMITATORS:
        short = SHORT_IMITATION
        arguments["learner"] = build("PPO", Probe())
    else:
        short = SHORT_ROLLOUT if issubclass(config, rlphase.parts.RolloutConfig) else SHORT_REPLAY
    short = {key: value for key, value in short.items() if key in settings_of(config)}
    arguments |= {"torso": Torso} | probe.arguments
    return kit.small(name, env_of(name, probe), settings=short | probe.settings | settings, **arguments)


def run(name, probe, **settings):
    """The config of a short run, and the weights that it ends with."""
    agent = build(name, probe, **settings)
    agent.train(env_of(name, probe), probe.steps, progress=False)
    return agent.config, np.concatenate([np.ravel(values) for values in learned_values(agent)])


def learned_values(agent):
    variables = [each for group in agent.registry.variables.values() for each in group]
    return kit.values([*variables, *(weight for network in agent.networks.values() for weight in network.weights)])


@functools.cache
def usual_run(name):
    return run(name, Probe())


def differ(first, second):
    return first.shape != second.shape or np.abs(first - second).max() > 1e-6


def values_by_type(config, setting):
    """One value to set against the present one; or two, if the present one is None, which may stand for either."""
    present = getattr(config, setting)
    annotation = typing.get_type_hints(type(config))[setting]
    kinds = typing.get_args(annotation) or (annotation,)
    if isinstance(present, bool):
        return (not present,)
    if isinstance(present, int) and float not in kinds:
        return (2 * present or 1,)
    if isinstance(present, Linear):
        return (present.start / 2,)
    if isinstance(present, int | float):
        return (present / 2 or 0.5,)
    for kind, values in {bool: (False, True), int: (1, 2), float: (0.0, 0.5)}.items():
        if present is None and kind in kinds:
            return values
    pytest.fail(f"{type(config).__name__}.{setting} needs an entry in PROBES.")


CASES = [
    (name, each) for name in AGENTS for each in settings_of(config_class(name)) if each not in probed_elsewhere(name)
]


@pytest.mark.filterwarnings("error:Training ended without a single update")
@pytest.mark.parametrize(("name", "setting"), CASES)
def test_a_setting_changes_what_is_learned(name, setting):
    probe = PROBES.get(f"{name}.{setting}") or PROBES.get(setting) or Probe()
    config, usual_weights = usual_run(name)
    weights = [run(name, probe, **{setting: value})[1] for value in probe.values or values_by_type(config, setting)]
    if len(weights) == 1:
        is_usual = probe.steps == SHORT_RUN and not (probe.env or probe.settings or probe.arguments)
        weights.append(usual_weights if is_usual else run(name, probe)[1])
    assert differ(*weights), f"{name} ignores {setting}. If it matters only with other settings, say so in PROBES."


@pytest.mark.parametrize("name", ["SAC", "GAIL"])
def test_the_same_settings_give_the_same_weights(name):
    """Or else the test above would pass whatever the settings do."""
    assert not differ(run(name, Probe())[1], usual_run(name)[1])


def test_every_probe_is_used():
    assert set(PROBES) <= {key for name, setting in CASES for key in (setting, f"{name}.{setting}")}


@pytest.mark.parametrize("name", kit.IMITATORS)
def test_a_discriminator_refuses_to_stack_frames(name):
    with pytest.raises(ValueError, match="Set frame_stack in the learner's config"):
        config_class(name)(frame_stack=2)


@pytest.mark.parametrize("name", ["DQN", "GAIL"])
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_compile_says_whether_an_update_is_traced(name, mode):
    agent = build(name, Probe(), compile=mode)

    def train_step(batch):
        raise InterruptedError(f"eager: {tf.executing_eagerly()}")  # This spares the trace of a whole update.

    agent.train_step = train_step
    with pytest.raises(InterruptedError, match=f"eager: {mode == 'eager'}"):
        agent.train(kit.env_for(name), SHORT_RUN, progress=False)


@pytest.mark.parametrize(("runtime", "passes_per_action"), [("numpy", 0), ("tensorflow", 1)])
def test_act_with_says_whether_tensorflow_runs_for_an_action(runtime, passes_per_action):
    agent = build("DQN", Probe(arguments={"torso": kit.Recorder}), act_with=runtime)
    for _ in range(2):
        agent.act(np.zeros(3, np.float32))
        passes = kit.recorded(agent.networks["online"])
    assert len(passes) == passes_per_action
