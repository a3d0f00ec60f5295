"""Pickles of format 1 name this module."""

from normkit._calls.saved import Gradients as Gradients
