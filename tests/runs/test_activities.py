"""`train_offline` and `clone_behavior` have a folder, and resume, as `train` does."""

import signal

import numpy as np
import pytest

import rlphase
from rlphase import Demonstrations
from rlphase.runs._logs import read_metrics
from tests.kit import Wander, agent_values, identical, layers, small

DATA = Demonstrations.record(lambda observation: int(observation[0] > 0), Wander(), 6, seed=0)
TORSOS = {"plain": lambda: layers.Dense(4), "recurrent": lambda: layers.SimpleRNN(2)}


def offline(agent, updates, **options):
    return agent.train_offline(DATA, updates, log_every=2, progress=False, **options)


def cloning(agent, updates, **options):
    sizes = {"batch_size": 8, "sequence_length": 2, "held_out": 0.3}
    return rlphase.clone_behavior(agent, DATA, updates=50 * updates, progress=False, **sizes, **options)


@pytest.mark.parametrize(("learn", "torso"), [(offline, "plain"), (offline, "recurrent"), (cloning, "recurrent")])
def test_a_resumed_run_equals_an_unbroken_one(learn, torso, tmp_path):
    def new_agent():
        settings = {"prioritized": torso == "plain", "normalize_observations": True, "sequence_length": 2, "n_step": 1}
        return small("DQN", torso=TORSOS[torso], mode="graph" if learn is cloning else "eager", settings=settings)

    unbroken, resumed = new_agent(), new_agent()
    history = learn(unbroken, 4)
    learn(new_agent(), 2, run_dir=tmp_path)
    assert learn(resumed, 4, run_dir=tmp_path, resume=True) == history
    assert identical(agent_values(resumed), agent_values(unbroken))
    assert read_metrics(tmp_path / "metrics.csv") == history
    assert identical(agent_values(rlphase.load(tmp_path)), agent_values(unbroken))


def test_ctrl_c_saves_an_offline_run_with_the_agents_own_replay(tmp_path):
    agent = small("DQN", torso=TORSOS["plain"])
    with pytest.warns(UserWarning, match="without a single update"):
        agent.train(Wander(), 5, progress=False)
    with pytest.raises(KeyboardInterrupt):
        offline(agent, 100, run_dir=tmp_path, callbacks=[lambda *_: signal.raise_signal(signal.SIGINT)])
    saved = rlphase.load(tmp_path)
    assert (saved.updates, saved.buffer.contents()["added"]) == (2, 5)


def test_a_folder_resumes_only_what_began_it(tmp_path):
    agent = small("DQN", torso=TORSOS["plain"])
    offline(agent, 2, run_dir=tmp_path)
    with pytest.raises(ValueError, match="'train_offline', which train cannot"):
        agent.train(Wander(), 9, run_dir=tmp_path, resume=True)
    with pytest.raises(ValueError, match="other demonstrations"):
        agent.train_offline(DATA[:3], 4, run_dir=tmp_path, resume=True)


def test_a_data_set_may_be_larger_than_the_replay():
    agent = small("DQN", torso=TORSOS["plain"], settings={"replay_capacity": 10})
    assert offline(agent, 2)[-1]["updates"] == 2


def test_weights_that_are_not_finite_never_replace_a_checkpoint(tmp_path):
    def spoil(agent, metrics):
        if agent.updates == 4:
            agent.networks["online"].weights[1].assign(np.full(4, np.inf))

    with pytest.warns(UserWarning, match="weights are not finite"):
        offline(small("DQN", torso=TORSOS["plain"]), 4, run_dir=tmp_path, checkpoint_every=2, callbacks=[spoil])
    assert rlphase.load(tmp_path).updates == 2
