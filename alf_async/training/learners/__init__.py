"""Learners keep the gathered rows in replay, and turn them into an algorithm's updates."""
