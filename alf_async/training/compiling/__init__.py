"""Runs an algorithm's update as one compiled graph, from the same Python that runs it eagerly."""
