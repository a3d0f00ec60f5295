"""The parts of `python -m tests.cuda`."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
