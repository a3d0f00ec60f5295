"""Runs planned calls on any library's arrays."""
