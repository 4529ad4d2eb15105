"""Time, memory and intervals, as every benchmark takes them."""

import re
import time
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap


def seconds(work, repeats=1):
    """The median time, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def median_interval(values):
    """The median, and the two ends of its 95% bootstrap interval."""
    ends = bootstrap([values], np.median, method="percentile", rng=0).confidence_interval
    return np.median(values), *ends


def peak_megabytes(status=None):
    """From a process's status, by default this one's. getrusage would inherit the parent's."""
    status = status or Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
