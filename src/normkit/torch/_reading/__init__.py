"""Reads a layer's `forward` into a graph, with the conditions under which that graph is right.

The code runs once, on stand-ins. It reaches the layer, its globals and its closures only through
them, so each thing that it looks at becomes a condition, and it can change nothing. Whatever has
no stand-in ends the reading.
"""
