"""Turns gymnasium envs, as people write them, into checked rows."""
