"""Runs a policy on envs at a steady rate, in this process or in spawned ones."""
