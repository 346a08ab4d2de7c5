"""A runner that records a `traceable` policy once, and replays it in NumPy."""
