"""The course of a preflight: run the script, compile its programs, and report."""

import argparse
import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from _systole import variables
from _systole.chips import Slice

from .. import _C, _libtpu
from . import bundle, files, page, report, targets, wording
from .compiling import Libtpu, Outcome
from .trace import Job, Trace

_DRY_RUN = "import sys, torch_tpu._preflight.dry_run as d; d.main(sys.argv[1])"


def _check_paths(options: argparse.Namespace) -> None:
    """Before the work, which can take minutes."""
    if not os.path.isfile(options.script):
        raise ValueError(f"There is no script {options.script!r}.")
    for flag, path in (("--html", options.html), ("--bundle", options.bundle)):
        if path is not None and (path.suffix == ".py" or path.is_dir()):
            raise ValueError(f"{flag} takes the name of a file to write, and not {str(path)!r}.")
        if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise ValueError(
                f"{flag}: {str(path.parent)!r} is not a folder that can be written to."
            )


def _dump_folder() -> Path | None:
    if not (name := variables.DUMP_DIR.read()):
        return None
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise ValueError(
            f"{variables.DUMP_DIR.name} must name a folder that can be written to: {error}"
        ) from None
    return Path(name)


def _dump(trace: Trace, folder: Path) -> None:
    for number, program in trace.programs.items():
        (folder / f"program-{os.getpid()}-{number}.mlir").write_text(program.text, "utf-8")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _dry_run(job: Job, output: IO[str]) -> Trace:
    job_file = job.scratch / "job"
    job_file.write_bytes(pickle.dumps(job))
    # A script that uses JAX itself must not look for a TPU either.
    environment = {"JAX_PLATFORMS": "cpu"} | os.environ
    # This process writes the dumps. The script's may be unable to, and its children would add
    # programs for the CPU plugin.
    environment.pop(variables.DUMP_DIR.name, None)
    if not job.has_real_values:
        # An import may ask for it before the script's writes are redirected, as dill's does.
        environment["TMPDIR"] = str(job.scratch)
    command = [sys.executable, "-P", "-c", _DRY_RUN, str(job_file)]
    confine = None if job.has_real_values else functools.partial(files.make_read_only, job.scratch)
    try:
        status = subprocess.run(
            command, env=environment, stdout=output, preexec_fn=confine
        ).returncode
    except subprocess.SubprocessError:
        raise ValueError(
            "The script would get placeholder values, and this system cannot keep it from saving "
            "them over your files: it allows neither Landlock (Linux 5.13) nor a mount namespace. "
            "Use a system that does, or a target of one chip without --shapes-only."
        ) from None
    if job.trace_file.exists():
        trace: Trace = pickle.loads(job.trace_file.read_bytes())
        if trace.bad_setting:
            raise ValueError(trace.bad_setting)
        return trace
    killed = " If this machine ran out of memory, pass --shapes-only." * (status == -9)
    return Trace(error=f"ended its process, with status {status}, before the report.{killed}")


def _compile(libtpu: Libtpu, trace: Trace, serialize: bool) -> dict[int, Outcome]:
    outcomes: dict[int, Outcome] = {}
    for number, outcome in libtpu.compile(trace, serialize):
        outcomes[number] = outcome
        if sys.stderr.isatty():
            progress = f"{len(outcomes)} of {len(trace.programs)}"
            print(f"Compiled for {libtpu.target}: {progress}", end="\r", file=sys.stderr)
    for number, outcome in outcomes.items():
        if outcome.error and not outcome.too_large:
            outcome.culprit = libtpu.culprit(trace.programs[number], trace)
    return outcomes


def _write_bundle(path: Path, job: Job, trace: Trace, outcomes: dict[int, Outcome]) -> int:
    executables = {}
    _libtpu.set_flags()
    for number, program in trace.programs.items():
        if analysis := outcomes[number].analysis:
            key = _C.tpu_cache_key(targets.library(), job.kind, program.text, program.options)
            executables[key] = analysis.executable
    with _replacing(path) as file:
        bundle.write(file, job.target, executables)
    return len(executables)


def run(options: argparse.Namespace) -> bool:
    """Returns whether the job passed. Raises ValueError for what is wrong with the command."""
    target = Slice.named(options.target)
    _check_paths(options)
    dumps = _dump_folder()
    # So that the script's process and the scratch folder go too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        contextlib.closing(Libtpu(target)) as libtpu,
        tempfile.TemporaryDirectory(prefix="systole-preflight-") as scratch,
    ):
        ranks, kind, capacity = (
            targets.as_published(target) if options.no_compile else libtpu.describe()
        )
        job = Job(
            options.script,
            options.arguments,
            target,
            ranks,
            kind,
            capacity,
            options.shapes_only,
            options.steps,
            Path(scratch),
            options.no_compile,
        )
        trace = _dry_run(job, sys.stderr if options.json else sys.stdout)
        if dumps:
            _dump(trace, dumps)
        if job.no_compile:
            outcomes = {number: Outcome() for number in trace.programs}
        else:
            outcomes = _compile(libtpu, trace, serialize=options.bundle is not None)

    found = report.make(job, trace, outcomes)
    if options.bundle and found["passed"]:
        count = _write_bundle(options.bundle, job, trace, outcomes)
        found["bundle"] = {"file": str(options.bundle), "programs": count}
    elif options.bundle:
        found["notes"].append("No bundle was written, because the job failed.")
    text = json.dumps(found, indent=2) if options.json else wording.for_terminal(found)
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    if options.html:
        with _replacing(options.html) as file:
            file.write(page.render(found).encode(errors="replace"))
    return bool(found["passed"])
