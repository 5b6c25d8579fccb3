"""A run's file: a line of JSON that describes the build, and then a line for each outcome."""

import contextlib
import json


def read_run(path):
    """Returns the description of the build, and the last outcome of each case."""
    # An interrupted run may have left half a line.
    *lines, _ = path.read_text().split("\n")
    entries = [json.loads(line) for line in lines]
    if not entries or "digest" not in entries[0]:
        raise SystemExit(f"{path} does not say which build it is from. Run the cases again.")
    return entries[0], {outcome["id"]: outcome for outcome in entries[1:]}


def latest_outcomes(paths):
    return {name: outcome for path in paths for name, outcome in read_run(path)[1].items()}


def resumable_outcomes(path, build):
    if not path.exists():
        return {}
    earlier, outcomes = read_run(path)
    if earlier["digest"] != build["digest"]:
        raise SystemExit(
            f"{path} is from another build, or from other settings. Start over with --output."
        )
    return outcomes


@contextlib.contextmanager
def writing_run(path, build, outcomes):
    """Starts the file with `outcomes`, and yields a function that adds one more."""
    with open(path, "w") as file:

        def write(entry):
            print(json.dumps(entry), file=file, flush=True)

        for entry in (build, *outcomes):
            write(entry)
        yield write
