"""Runs alf_async and its peers in turn on the same work. `python benchmarks/compare --help` says how."""
