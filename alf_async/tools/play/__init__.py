"""Plays trained policies in their env: one alone, or several in a match."""
