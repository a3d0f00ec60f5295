"""The compiled shortcut for repeated calls, and all knowledge of other projects' structs."""
