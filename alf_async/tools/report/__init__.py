"""From runs' folders to a page. Nothing here imports torch, runs a conf or writes into a run."""
