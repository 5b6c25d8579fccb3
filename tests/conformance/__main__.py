"""Runs the conformance cases. A case's id is suite/name/dtype, as in forward/add/float32."""

import argparse
import collections
import json
import os
import re
import sys
from pathlib import Path

from ..environment import CHEAP_COMPILES, HAS_LIBTPU

os.environ.setdefault("TORCH_TPU_COMPILER_OPTIONS", CHEAP_COMPILES)
os.environ.setdefault("TORCH_TPU_PLATFORM", "cpu")
os.environ.setdefault("TORCH_TPU_CACHE_DIR", "none")

from .cases import all_cases
from .known_failures import surprise
from .pool import run_all


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions, each for a whole id")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", default="1/1", help="run only the i-th of n parts")
    parser.add_argument("--resume", type=Path, help="keep outcomes here, and skip those it has")
    parser.add_argument("--fallbacks", action="store_true", help="list the cases that fall back")
    return parser.parse_args()


def selected_cases(arguments):
    pattern = re.compile("|".join(f"(?:{p})" for p in arguments.patterns) or ".*")
    cases = [case for case in all_cases() if pattern.fullmatch(case.id)]
    if not HAS_LIBTPU and any(case.suite == "tpu" for case in cases):
        print("SKIPPED the tpu suite: libtpu is not installed")
        cases = [case for case in cases if case.suite != "tpu"]
    shard, shards = map(int, arguments.shard.split("/"))
    return cases[shard - 1 :: shards]


def main():
    arguments = parse_arguments()
    cases = selected_cases(arguments)
    if not cases:
        sys.exit("no case matches")
    outcomes = {}
    if arguments.resume and arguments.resume.exists():
        earlier = map(json.loads, arguments.resume.read_text().splitlines())
        outcomes = {outcome["id"]: outcome for outcome in earlier}
    # What went wrong last time runs again.
    to_run = [case for case in cases if case.id not in outcomes or surprise(outcomes[case.id])]
    with open(arguments.resume or os.devnull, "a") as log:
        for outcome in run_all(to_run, arguments.jobs):
            outcomes[outcome["id"]] = outcome
            print(json.dumps(outcome), file=log, flush=True)
            if problem := surprise(outcome):
                print("FAILED", outcome["id"], " ".join(problem.split()), flush=True)
            elif arguments.fallbacks and outcome["status"] == "fallback":
                print("fallback", outcome["id"], *outcome["fallbacks"], flush=True)

    outcomes = [outcomes[case.id] for case in cases]
    by_suite = collections.defaultdict(collections.Counter)
    for outcome in outcomes:
        by_suite[outcome["id"].partition("/")[0]][outcome["status"]] += 1
    for suite, counts in by_suite.items():
        print(f"{suite}:", ", ".join(f"{count} {status}" for status, count in counts.items()))
    sys.exit(1 if any(map(surprise, outcomes)) else 0)


main()
