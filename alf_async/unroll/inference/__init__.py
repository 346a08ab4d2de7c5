"""Policies that run in another process than the tick: in the background, or in a server for many."""
