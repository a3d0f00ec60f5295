"""The compile cache of both back ends."""
