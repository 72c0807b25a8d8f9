import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rlphase.networks import MLP
from tests.kit import AGENTS, VECTOR, Wander, env_for, layers, python, recurrent, small

PLAYER = """
import json, pathlib, sys
sys.modules["rlphase"] = None
import numpy as np, tensorflow as tf

for folder in pathlib.Path(sys.argv[1]).iterdir():
    policy, played = tf.saved_model.load(str(folder)), []
    for rows in (1, 7):
        state = policy.initial_state(rows)
        for step in json.loads((folder / "steps.json").read_text()):
            arrays = {key: np.array(values[:rows], dtype) for key, (values, dtype) in step.items()}
            mask = {"action_mask": arrays.pop("mask")} if "mask" in arrays else {}
            action, state = policy.act(arrays.get("", arrays), state, **mask)
        played.append([x.numpy().tolist() for x in (action, *tf.nest.flatten(state))])
    (folder / "played.json").write_text(json.dumps(played))
"""


def agents():
    three, settings = spaces.Discrete(3, start=0), {"normalize_observations": True}
    for name in AGENTS:
        yield (
            name,
            env_for(name),
            small(
                name,
                settings=settings,
                torso=lambda: [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(8)],
            ),
        )
    env = Wander(action_space=three, masks="info")
    yield "recurrent", env, small("DQN", env, torso=recurrent, settings=settings | {"frame_stack": 2})
    env = Wander(
        spaces.Dict(a=VECTOR, b=spaces.Discrete(4), action_mask=spaces.MultiBinary(3)), three, masks="observation"
    )
    yield ("nested", env, small("PPO", env, torso=lambda: [MLP(()), layers.GRU(3)], settings={"sequence_length": 4}))


@pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")
def test_exported_policies_act_as_the_live_agent_without_rlphase(tmp_path):
    expected = {}
    for name, env, agent in agents():
        agent.train(env, 16, progress=False)
        agent.export(tmp_path / name)
        space, steps, results = batch_space(env.observation_space, 7), [], [(None, None)] * 7
        space.seed(0)
        for _ in range(3):
            batch, masks = space.sample(), 1 - np.eye(3, dtype=np.int8)[np.arange(7) % 3]
            arrays = (
                batch | {"action_mask": masks}
                if isinstance(batch, dict)
                else {"": batch, **({"mask": masks} if env.masks else {})}
            )
            steps.append({key: (array.tolist(), array.dtype.name) for key, array in arrays.items()})
            rows = [tf.nest.map_structure(lambda x, row=row: x[row], batch) for row in range(7)]
            results = [
                agent.act(row, state, action_mask=mask if env.masks else None)
                for row, mask, (_, state) in zip(rows, masks, results)
            ]
        (tmp_path / name / "steps.json").write_text(json.dumps(steps))
        states = zip(*[tf.nest.flatten(state) for _, state in results])
        expected[name] = [np.array([action for action, _ in results]), *map(np.concatenate, states)]
    python("-c", PLAYER, tmp_path)
    for name, arrays in expected.items():
        for rows, played in zip((1, 7), json.loads((tmp_path / name / "played.json").read_text())):
            for live, exported in zip(arrays, played, strict=True):
                np.testing.assert_allclose(exported, live[:rows], atol=1e-5, err_msg=name)
