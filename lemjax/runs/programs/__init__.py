"""Compiled programs: their cache on disk, and their division into phases on the host."""
