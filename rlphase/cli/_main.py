"""Reads the command, and turns what goes wrong into a message."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import rlphase
from rlphase._text import printable
from rlphase.cli._messages import explained, import_with_tensorflow
from rlphase.cli._options import OPTIONS, add_to_help, read_flags

_INTERRUPTED = 130

_TRAIN_USAGE = "rlphase train AGENT ENV [flags]\n       rlphase train FILE [flags]"
_ABOUT_TRAIN = """Trains an agent on one seed or several. FILE is a TOML file whose keys are these flags, or a run's
config.json, and flags overrule it. Every setting of the agent is a flag too: see `rlphase train dqn --help`."""
_ABOUT_CODE = "If the run used code of your own, name it again, as in --agent, --torso or --env module:name."


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Else the first seed takes all of a GPU's memory.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        print(f"rlphase: error: {explained(error)}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def _run(words: list[str]) -> None:
    if words[:1] == ["train"]:
        _train(words[1:])
        return
    parser = _parser()
    known, others = parser.parse_known_args(words or ["--help"])
    options = vars(known)
    command = options.pop("command")
    stray, flags = read_flags(others)
    if stray or (flags and command == "compare"):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if command != "compare":
        options["flags"] = flags
    getattr(import_with_tensorflow("rlphase.cli._commands"), command)(**options)


def _train(words: list[str]) -> None:
    leading, flags = read_flags(["--help" if word == "-h" else word for word in words or ["--help"]])
    if not flags.pop("help", False):
        import_with_tensorflow("rlphase.cli._training").train(leading, flags)
        return
    parser = argparse.ArgumentParser(usage=_TRAIN_USAGE, description=_ABOUT_TRAIN)
    for name, (default, text) in OPTIONS.items():
        add_to_help(parser, name, f"{text} Default: {default:,}." if isinstance(default, int) else text)
    if leading or "agent" in flags:
        import_with_tensorflow("rlphase.cli._training").add_settings_to_help(parser, leading, flags)
    parser.print_help()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlphase", description="Trains, scores, exports and compares RL agents.")
    parser.add_argument("--version", action="version", version=f"rlphase {rlphase.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    command("train", "Train an agent, as in: rlphase train dqn CartPole-v1 --steps 50000 --seeds 0-4")

    evaluate = command(
        "evaluate", "Score a trained agent on fresh episodes.", f"--env and --env-args are as in train. {_ABOUT_CODE}"
    )
    evaluate.add_argument("run", help="a run's folder, for its latest checkpoint; or a checkpoint, such as best.ckpt")
    evaluate.add_argument("--episodes", type=int, default=10, help="how many to play (default: 10)")
    evaluate.add_argument("--seed", type=int, default=10_000, help="one seed gives the same episodes")
    evaluate.add_argument("--video", metavar="FOLDER", help="record the first episode; needs the `video` extra")

    export = command("export", "Write a trained policy for a runtime that has no rlphase.", _ABOUT_CODE)
    export.add_argument("run", help="a run's folder, or a checkpoint")
    export.add_argument("path", help="a folder for a SavedModel, and else a file")
    export.add_argument("--format", choices=("saved_model", "litert", "onnx"), help="by default, as the path ends")

    compare = command("compare", "Compare the final scores of groups of seeds.")
    compare.add_argument("groups", nargs="+", metavar="FOLDER", help="a folder that holds the runs of one group")
    compare.add_argument("--metric", help="by default eval/return, or train/return if a run never evaluated")
    compare.add_argument("--plot", metavar="PNG", help="draw the learning curves; needs the `plot` extra")
    return parser
