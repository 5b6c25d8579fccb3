"""Runs the script in a process of its own, lowered for the target, and writes down what it did."""

import os
import pickle
import sys
import traceback
import types
from pathlib import Path

import torch

from .. import _C, _xla_options
from .._distributed import groups
from .._patches import on_request
from . import agreements, host_placeholders
from .files import Overlay
from .trace import Job, Trace
from .uploads import Uploads
from .watcher import EnoughSteps, Watcher


def _open_device(job: Job, watcher: Watcher) -> None:
    setup = _C.DryRun()
    setup.shapes_only, setup.kind, setup.capacity = job.shapes_only, job.kind, job.capacity
    setup.locate, setup.on_read = watcher.locate, watcher.on_read
    setup.on_fallback = watcher.on_fallback
    setup.local_options = _xla_options.for_guests()
    _C.begin_dry_run(setup)
    _xla_options.lower_for(_C.Target.named("tpu"))
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for index in range(_C.device_count()):
        # Where nothing is allocated, a job that is too large goes on, and so shows by how much.
        _C.set_memory_limit(index, 2**62 if job.shapes_only else min(host, job.capacity))
    watcher.attach()


def _run_script(job: Job) -> BaseException | None:
    """As `python script arguments` would."""
    main = types.ModuleType("__main__")
    main.__file__ = path = os.path.abspath(job.script)
    sys.modules["__main__"] = main
    sys.argv = [job.script, *job.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        try:
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        _C.synchronize(torch.accelerator.current_device_index())
    except EnoughSteps:
        pass
    except BaseException as error:
        return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return None


def _show(error: BaseException) -> str:
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return f"raised {type(error).__name__}: {error}".partition("\n")[0]
    if isinstance(error.code, int):
        return f"exited with status {error.code}"
    print(error.code, file=sys.stderr)
    return f"exited: {error.code}"


def _ran_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, torch.OutOfMemoryError) or _ran_out_of_memory(error.__context__)
    )


def main(job_file: str) -> None:
    job: Job = pickle.loads(Path(job_file).read_bytes())
    guards: list[Overlay | Uploads] = (
        [] if job.has_real_values else [Overlay(job.scratch), Uploads()]
    )
    for guard in guards:
        on_request.PREFLIGHT_GUARDS.apply(guard.install)
    if job.shapes_only:
        on_request.PREFLIGHT_SHAPES.apply(host_placeholders.install)
    if job.target.chips > 1:
        groups.stand_in_for_world(job.ranks, generation=job.target.generation)
        if job.shapes_only:
            on_request.PREFLIGHT_AGREEMENTS.apply(agreements.install)
    watcher = Watcher(job.steps)
    try:
        _open_device(job, watcher)
    except RuntimeError as refusal:
        job.trace_file.write_bytes(pickle.dumps(Trace(bad_setting=str(refusal))))
        return

    process = os.getpid()
    error = _run_script(job)
    failure = _show(error) if error else None
    if os.getpid() != process:
        sys.exit(1 if error else 0)
    trace = watcher.trace()
    trace.error, trace.out_of_memory = failure, _ran_out_of_memory(error)
    trace.notes += [note for guard in guards for note in guard.notes()]
    job.trace_file.write_bytes(pickle.dumps(trace))
