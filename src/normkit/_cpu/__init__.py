"""The CPU back end. Importing this package compiles nothing and starts no threads."""
