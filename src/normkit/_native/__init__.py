"""The steps that every call takes, as compiled functions that Python calls like its builtins."""
