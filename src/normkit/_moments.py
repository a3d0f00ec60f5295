"""Pickles of format 1 name this module."""

from normkit._math.moments import Moments as Moments
