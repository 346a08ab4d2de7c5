"""Reads a run's folder as docs/reference/storage.md describes it, with no help from the package."""

import contextlib
import fcntl
import hashlib
import io
import json
import os

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

FIRST, LAST = 0, 2


def summary_of(root_dir):
    return json.loads((root_dir / "summary.json").read_text())


def curves_of(root_dir):
    events = EventAccumulator(str(root_dir)).Reload()
    return {tag: [each.value for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def stored_rows(root_dir):
    return np.concatenate([np.load(path) for path in sorted(root_dir.glob("experience/*.npy"))])


def stored_steps(root_dir):
    """Counts the rows that form a transition with the one before them."""
    rows = stored_rows(root_dir)
    rows = rows[["source", "sequence", "step_type"]][np.argsort(rows["source"], kind="stable")]
    before, after = rows[:-1], rows[1:]
    follows = (before["source"] == after["source"]) & (before["sequence"] + 1 == after["sequence"])
    return int((follows & (before["step_type"] != LAST) & (after["step_type"] != FIRST)).sum())


def checkpoint_paths(root_dir):
    """By env step, oldest first."""
    return {int(path.stem[5:]): path for path in sorted(root_dir.glob("checkpoints/step-*.pt"))}


def newest_checkpoint(root_dir):
    return torch.load(max(checkpoint_paths(root_dir).values()), weights_only=True)


def write_checkpoint(path, state):
    """The checksum is the comment of the zip archive, whose last two bytes were that comment's length."""
    torch.save({"version": 2, **state}, archive := io.BytesIO())
    body = archive.getvalue()[:-2] + bytes([64, 0])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def amend_checkpoint(root_dir, **entries):
    """Replaces these entries of the newest."""
    write_checkpoint(max(checkpoint_paths(root_dir).values()), newest_checkpoint(root_dir) | entries)


@contextlib.contextmanager
def held(root_dir):
    """Locks the folder, as a live trainer or sweep does."""
    descriptor = os.open(root_dir, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
