"""Times rlphase, Stable-Baselines3 and SBX on the same work, in turns. Run it on an idle machine.

    python -m venv .venv-peers && .venv-peers/bin/pip install stable-baselines3 sbx-rl
    python examples/benchmarks/speed.py --peers .venv-peers/bin/python

Each library lives in a process of its own, which waits while another is timed.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from workloads import WORKLOADS

CONTENDERS = ("rlphase", "sb3-1-thread", "sb3-all-threads", "sbx")


class Contender:
    def __init__(self, python, library, checkout=None):
        environment = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
        command = [python, str(Path(__file__).with_name("contender.py")), library]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self.imported = self.ask("import")["seconds"]

    def ask(self, request):
        print(request, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"{self.process.args[-1]} failed; its error is above.")
        return json.loads(answer)

    def close(self):
        self.process.communicate()


def measure(name, contenders, rounds):
    """For each library: median steps per second, start-up seconds and peak megabytes."""
    if not WORKLOADS[name].runs_on_sbx:
        contenders = {library: each for library, each in contenders.items() if library != "sbx"}
    if WORKLOADS[name].hindsight:  # Neither the bare loops nor 0.2 have it.
        contenders = {library: each for library, each in contenders.items() if library not in ("bare", "before")}
    started = {library: contender.ask(name) for library, contender in contenders.items()}
    timings = {library: [] for library in contenders}
    for _ in range(rounds):
        for library, answers in timings.items():
            answers.append(contenders[library].ask("time"))
    return {
        library: (
            statistics.median(WORKLOADS[name].steps / answer["seconds"] for answer in answers),
            contenders[library].imported + started[library]["seconds"],
            answers[-1]["megabytes"],
        )
        for library, answers in timings.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=" ".join(WORKLOADS))
    parser.add_argument("--peers", help="the Python of the peers' environment; without it, rlphase runs alone")
    parser.add_argument("--before", metavar="CHECKOUT", help="also time the rlphase of another checkout")
    parser.add_argument("--bare", action="store_true", help="also time the loops of bare.py")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    needs_sbx = any(WORKLOADS[name].runs_on_sbx for name in args.workloads)
    with contextlib.ExitStack() as stack:
        contenders = {
            library: stack.enter_context(
                contextlib.closing(Contender(sys.executable if library == "rlphase" else args.peers, library))
            )
            for library in (CONTENDERS if args.peers else CONTENDERS[:1])
            if library != "sbx" or needs_sbx
        }
        if args.before:
            before = Contender(sys.executable, "rlphase", os.path.abspath(args.before))
            contenders["before"] = stack.enter_context(contextlib.closing(before))
        if args.bare:
            contenders["bare"] = stack.enter_context(contextlib.closing(Contender(sys.executable, "bare")))
        print(
            "| workload | rlphase | SB3 | SBX | times the faster peer | start-up, s | peak memory so far, MB |\n"
            + "|---" * 7
            + "|"
        )
        for name in args.workloads:
            found = measure(name, contenders, args.rounds)
            sb3 = max((found[library] for library in found if library.startswith("sb3")), default=None)
            columns = [found["rlphase"], sb3, found.get("sbx")]
            speeds, starts, memories = ([f"{c[index]:,.0f}" if c else "-" for c in columns] for index in range(3))
            peers = [column[0] for column in columns[1:] if column]
            ratio = f"{columns[0][0] / max(peers):.2f}" if peers else "-"
            if "before" in found:
                ratio += f" ({columns[0][0] / found['before'][0]:.2f} times before)"
            if "bare" in found:
                ratio += f" (a bare loop: {found['bare'][0]:,.0f} steps)"
            print("|", " | ".join([name, *speeds, ratio, " / ".join(starts), " / ".join(memories)]), "|", flush=True)


if __name__ == "__main__":
    main()
