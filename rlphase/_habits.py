"""Answers the words of Stable-Baselines3 with ours, and a misspelt name with the nearest one."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

_OURS = {
    "gamma": "the setting `discount`",
    "buffer_size": "the setting `replay_capacity`",
    "learning_starts": "the setting `warmup_steps`",
    "train_freq": "the setting `train_every`",
    "gradient_steps": "the setting `updates_per_train`",
    "target_update_interval": "the setting `target_sync_every`, which counts updates",
    "tau": "the setting `target_tau`",
    "exploration_fraction": "the setting `epsilon`, as in Linear(1.0, 0.05, steps)",
    "n_steps": "the setting `train_every`, which sums over the envs (or `n_step`, for n-step returns)",
    "n_epochs": "the setting `epochs`",
    "clip_range": "the setting `clip`",
    "ent_coef": "the setting `entropy_weight` (in SAC, `temperature`)",
    "learning_rate": "an optimizer, as in optimizer=rlphase.optimizers.Adam(1e-4), or `agent.learning_rate = 1e-4`",
    "max_grad_norm": "an optimizer, as in optimizer=rlphase.optimizers.Adam(1e-4, clip_norm=0.5)",
    "policy_kwargs": "a torso, as in torso=lambda: rlphase.networks.MLP((128, 128))",
    "verbose": "train(..., progress=False) for silence",
    "tensorboard_log": "train(..., run_dir=folder)",
    "n_envs": "`envs`",
    "n_timesteps": "`steps`",
    "learn": "agent.train(env, steps)",
    "num_timesteps": "agent.steps",
    "deterministic": "agent.act(observation) and rlphase.evaluate(agent, env), which are greedy unless explore=True",
    "MlpPolicy": "the two spaces, as in rlphase.PPO(env.observation_space, env.action_space): they choose the network",
}
_OURS |= dict.fromkeys(("CnnPolicy", "MultiInputPolicy"), _OURS["MlpPolicy"])

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def answer_to(word: str) -> str | None:
    """A sentence that says what takes the place of one of Stable-Baselines3's words. None for any other word."""
    return f"In place of Stable-Baselines3's `{word}`, use {_OURS[word]}." if word in _OURS else None


def advice_on(name: str, known: Collection[str]) -> str:
    """A sentence for someone who gave a name that is not among the known ones."""
    if nearest := difflib.get_close_matches(name, known, n=1):
        return answer_to(name) or f"Did you mean `{nearest[0]}`?"
    return answer_to(name) or f"The choices are: {', '.join(known)}."


def check_keywords(kind: type, keywords: Iterable[str], settings: Collection[str] = ()) -> None:
    """Refuses a keyword that a class's constructor lacks, with advice. `settings` are those of an agent's config."""
    parameters = inspect.signature(cast(Any, kind).__init__).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return
    for name in keywords:
        if name not in parameters:
            advice = advice_on(name, list(parameters)[1:])
            if name in settings:
                advice = f"It is a setting: pass config={cast(Any, kind).config_class.__name__}({name}=...)."
            raise TypeError(f"{kind.__name__} got an unexpected keyword argument {name!r}. {advice}")


def answering_habits(function: FunctionT) -> FunctionT:
    """Decorates a function that users of Stable-Baselines3 would call with `deterministic=`."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if "deterministic" in kwargs:
            raise TypeError(f"{function.__name__} has no argument 'deterministic'. {answer_to('deterministic')}")
        return function(*args, **kwargs)

    return cast(FunctionT, checked)
