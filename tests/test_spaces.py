import numpy as np
import pytest
from gymnasium import spaces

from rlphase.spaces import Actions, Observations


def features(space, observation):
    codec = Observations(space)
    return codec.nest([leaf.numpy()[0] for leaf in codec.features([leaf[None] for leaf in codec.split(observation)])])


def test_features():
    assert features(spaces.Discrete(3, start=-1), -1).tolist() == [1, 0, 0]
    assert features(spaces.MultiDiscrete([[2, 3], [4, 2]]), [[1, 0], [3, 1]]).tolist() == [
        0,
        1,
        1,
        0,
        0,
        0,
        0,
        0,
        1,
        0,
        1,
    ]
    assert features(spaces.MultiBinary([2, 3]), [[1, 0, 0], [0, 1, 1]]).tolist() == [1, 0, 0, 0, 1, 1]
    assert features(spaces.Box(0, 9, (), np.float64), 2.5).tolist() == [2.5]
    image = features(spaces.Box(0, 255, (2, 2), np.uint8), np.full((2, 2), 255, np.uint8))
    assert image.dtype == np.float32 and image.tolist() == [[255, 255], [255, 255]]


def test_nests_keep_their_shape_less_the_mask():
    space = spaces.Dict(
        b=spaces.Tuple([spaces.Discrete(2)]), action_mask=spaces.MultiBinary(2), a=spaces.Box(0, 1, (1,))
    )
    seen = features(space, {"a": [0.5], "b": (1,), "action_mask": [1, 0]})
    assert seen.keys() == {"a", "b"} and seen["b"][0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (spaces.Box(0, 1, (2,)), [0.0], r"shape \(1,\)"),
        (spaces.Box(0, 1, (2,)), [0.0, np.nan], "NaN"),
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "outside"),
        (spaces.Discrete(2), 2, "outside"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"no observation\['a'\]"),
    ],
)
def test_bad_observations(space, observation, words):
    with pytest.raises(ValueError, match=words):
        Observations(space).split(observation)


def test_the_pair_from_reset_is_explained():
    with pytest.raises(ValueError, match="pass its first part"):
        features(spaces.Box(0, 1, (2,)), (np.zeros(2), {}))


def test_box_actions_scale_to_uneven_bounds_and_back():
    actions = Actions(spaces.Box(np.float32([[0, -3], [5, -np.inf]]), np.float32([[1, 1], [5, np.inf]])))
    own = np.float32([[7, -0.5, 0, 9]])
    assert actions.to_env(own).tolist() == actions.to_env_in_graph(own).numpy().tolist() == [[[1, -2], [5, 9]]]
    assert actions.from_env([[1, -2], [5, 9]]).tolist() == actions.features(own)[0].numpy().tolist() == [1, -0.5, 0, 9]
