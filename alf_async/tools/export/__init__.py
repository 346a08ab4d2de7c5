"""Writes a trained policy as a file that needs nothing of this package."""
