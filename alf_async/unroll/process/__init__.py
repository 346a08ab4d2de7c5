"""Supervised child processes. Nothing here knows of RL or torch."""
