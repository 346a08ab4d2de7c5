"""The envs of one unroller: one way for a command to reach them, and one way to stop them."""
