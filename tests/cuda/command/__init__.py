"""The parts of `python -m tests.cuda`."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[3]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
