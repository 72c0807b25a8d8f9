"""The commands, in this process and with tiny eager agents."""

import json
import sys

import gymnasium as gym
import keras
import pytest

import rlphase
from rlphase.cli import _building, _options, _plan
from rlphase.cli._main import main
from rlphase.optimizers import Adam
from rlphase.schedules import Linear
from tests.kit import ROOT, agent_values, identical, python

QUICK = "--compile eager --warmup-steps 8 --train-every 8 --updates-per-train 1 --batch-size 4 --eval-episodes 1"
OWN_CODE = """
import pathlib, gymnasium as gym, keras, rlphase
pathlib.Path("imported").touch()

def make(limit):
    return gym.make("CartPole-v1", max_episode_steps=limit)

class Double(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs

class Mine(rlphase.DQN):
    pass

def several():
    return gym.make_vec("CartPole-v1", 2, "sync")

def broken():
    return {}["key"]
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def run(capsys):
    def run(command, *more, status=0):
        found = main([*command.split(), *more])
        text = "".join(capsys.readouterr())
        assert found == status, text
        return text

    return run


def same_agents(first, second, **keywords):
    return identical(agent_values(rlphase.load(first, **keywords)), agent_values(rlphase.load(second, **keywords)))


def test_flags_a_file_and_python_give_the_same_run(run, tmp_path):
    run(
        f"train dqn CartPole-v1 --steps 2e1 --seed 3 --run-dir flags {QUICK} --widths 3 2 --no-double --envs 2",
        *("--learning_rate=Linear(0.1, 0.0, 40)", "--env-args", "max_episode_steps=5"),
    )
    (tmp_path / "file.toml").write_text(
        'agent = "DQN"\nenv = "CartPole-v1"\nsteps = 999\nseeds = [3]\nwidths = [3, 2]\ndouble = false\nenvs = 2\n'
        'optimizer = "Adam(Linear(0.1, 0.0, steps=40))"\n[env_args]\nmax_episode_steps = 5\n'
    )
    run(f"train file.toml --steps 20 {QUICK}")
    env = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=5)
    rlphase.DQN(
        env.single_observation_space,
        env.single_action_space,
        torso=lambda: rlphase.networks.MLP((3, 2), layer_norm=True),
        optimizer=Adam(Linear(0.1, 0.0, 40)),
        config=rlphase.DQNConfig(
            compile="eager",
            warmup_steps=8,
            train_every=8,
            updates_per_train=1,
            batch_size=4,
            double=False,
            normalize_observations=True,
        ),
        seed=3,
    ).train(env, 20, run_dir="python", progress=False)
    assert same_agents("flags/seed-3", "python") and same_agents("runs/file/seed-3", "python")
    for name in ("python", "flags/seed-3"):
        assert "warning" not in run(f"train {name}/config.json --run-dir again/{name}")
        assert same_agents(f"again/{name}/seed-3", "python")


@pytest.mark.keras2
def test_a_config_json_keeps_phases_schedules_keras_objects_and_a_drawn_seed(run):
    env = gym.make("FrozenLake-v1", is_slippery=False, desc=["SF", "FG"])
    agent = rlphase.PPO(
        env.observation_space,
        env.action_space,
        torso=lambda: keras.Sequential([keras.layers.Dense(2, "tanh", kernel_initializer="orthogonal")]),
        actor_optimizer=keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)),
        config=rlphase.PPOConfig(
            compile="eager",
            train_every=8,
            batch_size=8,
            epochs=1,
            clip=Linear(0.2, 0.1, 9),
            phases=rlphase.Phases(loss=rlphase.EVAL),
        ),
    )
    agent.train(env, 8, run_dir="first", progress=False)
    assert "warning" not in run("train first/config.json")
    assert same_agents("first", f"runs/first-repeat/seed-{agent.seed}")


def test_widths_keep_observations_standardised_unless_the_user_says_otherwise(run, tmp_path):
    def normalizes(command):
        run(f"train {command} --steps 0 --eval-episodes 0 --run-dir {(folder := len(list(tmp_path.iterdir())))}")
        return json.loads((tmp_path / f"{folder}/seed-0/config.json").read_text())["config"]["normalize_observations"]

    assert not normalizes("ppo CartPole-v1")
    assert normalizes("0/seed-0/config.json --widths 2")
    assert not normalizes("ppo CartPole-v1 --widths 2 --no-normalize-observations")


def test_a_default_that_gives_way_is_not_taken_for_the_users_number(run, tmp_path):
    run("train dqn CartPole-v1 --steps 0 --run-dir a --widths 2 --n-step 8")
    file = tmp_path / "a/seed-0/config.json"
    record = json.loads(file.read_text())
    record["config"]["discount"] = 0.5
    file.write_text(json.dumps(record))
    config = _building.constructor_arguments(_plan.plan_of([str(file)], {}), rlphase.DQN)["config"]
    assert (config.batch_size.for_images, type(config.n_step), config.discount) == (32, int, 0.5)


def test_what_a_config_json_cannot_repeat_is_named(run):
    env = gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)
    agent = rlphase.DQN(env.observation_space, env.action_space, torso=list, seed=0)
    agent.networks["online"].set_weights([0 * weight for weight in agent.networks["online"].get_weights()])
    agent.train(env, 0, run_dir="first", progress=False)
    text = run("train first/config.json")
    assert "other weights" in text and "env_classes was ClipReward > TimeLimit" in text
    assert "had ClipReward" in run("evaluate first --episodes 1")


def test_a_run_folder_imports_only_what_the_user_names_again(run, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    (tmp_path / "own.toml").write_text('agent = "mine:Mine"\nenv = "mine:make"\ntorso = "mine:Double"')
    run(f"train own.toml --env-args limit=3 --steps 16 --run-dir a --learning-rate 0.5 {QUICK}")
    (tmp_path / "imported").unlink()
    own = sys.modules.pop("mine")
    names = "--agent mine:Mine --env mine:make --torso mine:Double"
    assert f"add: {names}" in run("train a/seed-0/config.json", status=1)
    assert "add: --env mine:make" in run("evaluate a", status=1)
    assert "--agent mine:Mine --torso mine:Double" in run("export a policy", status=1)
    assert not (tmp_path / "imported").exists()
    assert "mean return 3.0" in run(f"evaluate a {names}")
    assert "warning" not in run(f"train a/seed-0/config.json --run-dir b {names}")
    assert same_agents("a/seed-0", "b/seed-0", agent_class=own.Mine, torso=own.Double)
    assert "Did you mean `make`?" in run("train dqn mine:maek", status=1)
    assert 'mine.py", line' in run("train dqn mine:broken", status=1)


def test_the_users_function_may_make_several_envs(run, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    run("train dqn mine:several --steps 0 --widths 2 --run-dir a")
    assert "warning" not in run("train a/seed-0/config.json --env mine:several")
    assert "needs a single Gymnasium env" in run("train dqn mine:several --envs 2", status=1)


@pytest.mark.parametrize(
    ("command", "content", "words"),
    [
        ("dqn CartPole-v1 --discont 0.9", "", "Did you mean `discount`?"),
        ("dqn CartPole-v1 --gamma 0.9", "", "use the setting `discount`"),
        ("dqn CartPole-v1 --discount 2", "", "discount must be finite and at least 0 and at most 1"),
        ("dqn CartPole-v1 --seeds 4-0", "", "seeds must be like"),
        ("dqn CartPole-v1 --steps", "", "--steps needs a value"),
        ("dqn CartPole-v1 --epsilon Liner(1,0,9)", "", "Did you mean `Linear`?"),
        ("dqn CartPole-v1 --torso 64", "", "torso must be like"),
        ("dqn CartPole-v1 --optimizer adam", "", "optimizer must be like"),
        ("dqm CartPole-v1", "", "Did you mean `dqn`?"),
        ("dqn CartPol-v1", "", "Did you mean: `CartPole`?"),
        ("dqn", "", "Name the env"),
        ("missing.toml", "", "No such file"),
        ("a.toml", 'agent = "dqn"\nsteps = = 3', "line 2"),
        ("a.toml", 'agent = "dqn"\nbatchsize = 3', "In 'a.toml': DQN has no setting 'batchsize'. Did you mean"),
        ("a.toml", 'agent = "dqn"\nenv = "json:loads"', "add: --env json:loads"),
        ("a.toml", 'agent = "dqn"\nepsilon = "print(1)"', "'print' is not among the classes"),
        ("a.toml", 'agent = "dqn"\ntorso = "Dense(2, {1: 2})"', "is no number, string, list or object"),
        (f"{ROOT}/tests/fixtures/version_2_run/config.json", "", "is from rlphase 0.2"),
    ],
)
def test_bad_input_gets_its_fix_and_no_traceback(run, tmp_path, command, content, words):
    (tmp_path / "a.toml").write_text(content)
    text = run(f"train {command}", status=1)
    assert words in text and "Traceback" not in text and not (tmp_path / "runs").exists()


def test_seeds_resume_and_are_compared_and_exported(run, tmp_path):
    command = f"train dqn CartPole-v1 --run-dir a --jobs 1 {QUICK} --widths 2 --env-args max_episode_steps=4"
    run(f"{command} --seeds 0 --steps 3")
    assert "a/seed-0: 4 steps" in run(f"{command} --seeds 0-1 --steps 4")
    assert (tmp_path / "a/seed-0/metrics.csv").read_text().count("\n") == 3
    assert "holds 2 runs" in run("evaluate a", status=1)
    assert "4 to 4" in run("compare a a/seed-1")
    run("export a/seed-0/best.ckpt policy")
    assert (tmp_path / "policy/saved_model.pb").exists()


@pytest.mark.parametrize("file", sorted((ROOT / "examples/presets").glob("*.toml")), ids=lambda file: file.stem)
def test_the_presets_are_sound(file):
    plan = _plan.plan_of([str(file)], {})
    kind = _building.agent_class(plan.option("agent"))
    _building.check_names(plan, kind)
    assert _building.constructor_arguments(plan, kind)["config"] != kind.config_class()
    assert plan.option("env") in gym.registry and _options.seeds_in(plan.option("seeds"))[0] == 0


@pytest.mark.parametrize("agent", _options.AGENTS)
def test_help_has_every_setting_with_its_docstring(run, agent):
    text = " ".join(run(f"train {agent} --help").split())
    assert "--discount X The weight of the next step's value." in text and "--torso X makes" in text


def test_help_imports_no_tensorflow():
    script = "import sys; from rlphase.cli._main import main; main(['train', '-h']); print('numpy' in sys.modules)"
    assert python("-c", script).endswith("False\n")
