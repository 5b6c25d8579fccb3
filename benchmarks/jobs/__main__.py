"""Runs one job in this process, as for a profiler: python -m benchmarks.jobs ode tpu 0.1"""

import argparse
import time

from ..timing import tpu
from . import JOBS, load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", choices=JOBS)
parser.add_argument("device", choices=("tpu", "cpu"))
parser.add_argument("scale", type=float, help="1 is about a minute on the CPU, and 0 the least")
options = parser.parse_args()
job = load(options.job)
start = time.perf_counter()
results = job(options.device, options.scale)
print(f"{time.perf_counter() - start:.1f} s. The last results: {results[-4:]}")
print(tpu.metrics())
