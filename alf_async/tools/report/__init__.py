"""Makes a page from runs' folders. Nothing here imports torch, runs a conf or writes into a run."""
