"""Other ways to compute an action, and other places to run a tick. start.py chooses among them."""
