"""Runs the conformance cases. A case's id is suite/name/dtype, as in forward/add/float32."""

import argparse
import collections
import os
import re
import sys
from pathlib import Path

from ..environment import CHEAP_COMPILES, HAS_LIBTPU

os.environ.setdefault("TORCH_TPU_COMPILER_OPTIONS", CHEAP_COMPILES)
os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
os.environ.setdefault("TORCH_TPU_CACHE_DIR", "none")

from .build import describe_build
from .cases import all_cases
from .expected import surprise
from .outcomes import latest_outcomes, resumable_outcomes, writing_run
from .pool import run_all


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions, each for a whole id")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", default="1/1", help="run only the i-th of n parts")
    parser.add_argument("--timeout", type=float, default=600, help="seconds that one case may take")
    parser.add_argument("--fallbacks", action="store_true", help="list the cases that fall back")
    keep = parser.add_mutually_exclusive_group().add_argument
    keep("--output", type=Path, metavar="FILE", help="write the outcomes there, afresh")
    keep("--resume", type=Path, metavar="FILE", help="add to the outcomes there, and skip those")
    parser.add_argument(
        "--surprises-of",
        type=Path,
        action="append",
        metavar="FILE",
        help="run only the cases whose outcomes in that run the tables do not expect",
    )
    arguments = parser.parse_args()
    arguments.output = arguments.output or arguments.resume
    if arguments.output in (arguments.surprises_of or ()):
        parser.error("--output would overwrite the run that --surprises-of reads")
    return arguments


def selected_cases(cases, arguments):
    pattern = re.compile("|".join(f"(?:{p})" for p in arguments.patterns) or ".*")
    cases = [case for case in cases if pattern.fullmatch(case.id)]
    if arguments.surprises_of:
        earlier = latest_outcomes(arguments.surprises_of)
        cases = [case for case in cases if case.id in earlier and surprise(earlier[case.id])]
    shard, shards = map(int, arguments.shard.split("/"))
    return cases[shard - 1 :: shards]


def print_summary(outcomes):
    by_suite = collections.defaultdict(list)
    for outcome in outcomes:
        by_suite[outcome["id"].partition("/")[0]].append(outcome)
    for suite, members in by_suite.items():
        statuses = collections.Counter(outcome["status"] for outcome in members)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        print(f"{suite}: {counts} ({sum(o['cpu_seconds'] for o in members):.1f} CPU-seconds)")
    if "tpu" in by_suite and not HAS_LIBTPU:
        print(
            "libtpu is not installed: the tpu suite checked values, and compiled nothing for a TPU"
        )


def main():
    arguments, every_case = parse_arguments(), all_cases()
    cases = selected_cases(every_case, arguments)
    if not cases:
        sys.exit("no case matches")
    build = describe_build(len(every_case))
    outcomes = resumable_outcomes(arguments.output, build) if arguments.resume else {}
    # What went wrong before the interruption runs again.
    to_run = [case for case in cases if case.id not in outcomes or surprise(outcomes[case.id])]
    with writing_run(arguments.output or os.devnull, build, outcomes.values()) as write:
        for outcome in run_all(to_run, arguments.jobs, arguments.timeout):
            outcomes[outcome["id"]] = outcome
            write(outcome)
            if problem := surprise(outcome):
                print("FAILED", outcome["id"], problem, flush=True)
            elif arguments.fallbacks and outcome["fallbacks"]:
                print("fallback", outcome["id"], *outcome["fallbacks"], flush=True)

    outcomes = [outcomes[case.id] for case in cases]
    print_summary(outcomes)
    surprises = sum(surprise(outcome) is not None for outcome in outcomes)
    print(f"{len(to_run)} of {len(cases)} cases were run; {surprises} were not as expected")
    sys.exit(1 if surprises else 0)


if __name__ == "__main__":
    main()
