"""Keeps steps in memory and turns them into what algorithms learn from."""
