"""Sweeps: many runs of one conf, each an ordinary `alf_async.train` in a folder of its own."""
