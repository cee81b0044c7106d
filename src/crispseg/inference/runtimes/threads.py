"""The thread limit of the CPU runtimes, whose own defaults ignore container quotas."""

import os

import cv2


def get_thread_limit() -> int:
    """The lowest of the CPU affinity, the cgroup CPU quota and `OMP_NUM_THREADS`."""
    cpu_count = cv2.getNumberOfCPUs()
    # OpenMP allows a list, with one value for each nesting level.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(requested) or cpu_count, cpu_count) if requested.isdecimal() else cpu_count
