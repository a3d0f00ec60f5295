"""Finds norms, and what they can absorb, in a graph whose nodes have example values."""
