"""The preflight: whether this machine can hold a conf's rate."""
