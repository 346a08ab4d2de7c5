"""A policy, its weights as bytes, and the runners that compute its actions."""
