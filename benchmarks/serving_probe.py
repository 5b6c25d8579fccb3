"""Runs in each of a server's processes, and controls the simulator where the device is."""

import json
import sys
import threading
import time
from pathlib import Path

from tools import simulator

_SAMPLE_SECONDS = 0.05


def _follow(folder: Path) -> None:
    """A new file `delay` sets that of a launch, and starts the samples anew."""
    while not ((core := sys.modules.get("torch_tpu._C")) and core.is_open()):
        time.sleep(0.5)
    main = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    with (folder / "samples").open("a", buffering=1) as samples:
        while True:
            if (asked := folder / "delay").exists():
                simulator.repeat_results()
                simulator.delay("launch", float(asked.read_text()))
                asked.unlink()
                samples.truncate(0)
            counts = map(simulator.count, ("LoadedExecutable_Execute", "busy_nanoseconds"))
            clocks = time.perf_counter_ns(), time.clock_gettime_ns(main)
            print(json.dumps([*counts, *clocks]), file=samples)
            time.sleep(_SAMPLE_SECONDS)


def start(folder: str) -> None:
    threading.Thread(target=_follow, args=[Path(folder)], daemon=True).start()
