"""Streams of rows whose true history is known, for comparing fast code with slow, direct code."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from internal.core import Layout

from alf_async import StepType

# A row's observation is its `name`, and its prev_action is `-name`.
LAYOUT = Layout(spaces.Box(0, 1e6, (1,), np.float32), spaces.Box(-1e6, 0, (1,), np.float32))

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)


@dataclass(eq=False)
class Step:
    name: int
    source: int
    sequence: int
    step_type: int
    reward: float
    discount: float
    before: "Step | None"  # in its episode, whether or not that row arrived
    after: "Step | None" = None
    policy_version: int = 1

    def frames(self, history):
        """The steps in the stack that a policy saw here, oldest first."""
        return [*(self.before or self).frames(history - 1), self] if history else [self]


def play(events):
    """Turns (source, event) pairs into the steps that reach the trainer."""
    newest, counts, arrived = {}, {}, []
    for name, (source, event) in enumerate(events, start=1):
        before = newest.get(source)
        if event == "restart" or (before and before.step_type == StepType.LAST):
            before = None
        ends = event in ("terminate", "truncate")
        counts[source] = 0 if event == "restart" else counts.get(source, -1) + 1
        step = newest[source] = Step(
            name=name,
            source=source,
            sequence=counts[source],
            step_type=(StepType.LAST if ends else StepType.MID) if before else StepType.FIRST,
            reward=(name * 7 % 11 - 5) / 2 if before else 0.0,
            discount=0.0 if before and event == "terminate" else 1.0,
            before=before,
        )
        if before:
            before.after = step
        if event != "drop":
            arrived.append(step)
    return arrived


def rows_of(steps, layout=LAYOUT):
    rows = layout.empty(len(steps))
    for column in ("source", "sequence", "step_type", "reward", "discount", "policy_version"):
        rows[column] = [getattr(step, column) for step in steps]
    names = np.array([step.name for step in steps], np.float32)[:, None]
    rows["observation"], rows["prev_action"] = names, -names
    rows["action"] = -0.5  # what the policy asked for, which was not what happened
    return rows


def whole_transitions(steps, history=0):
    """The steps that start a transition of which every needed row is among `steps`."""
    here = set(steps)
    return [step for step in steps if step.after in here and here.issuperset(step.frames(history))]


@st.composite
def chunked_streams(draw, max_chunk=8):
    """Lists of steps, as they might be gathered one after another."""
    event = st.sampled_from(["step"] * 10 + ["terminate", "truncate", "drop", "restart"])
    source = st.integers(0, draw(st.integers(0, 2)))
    steps = play(draw(st.lists(st.tuples(source, event), min_size=20, max_size=70)))
    chunks = []
    while steps:
        size = draw(st.integers(1, max_chunk))
        chunks.append(steps[:size])
        steps = steps[size:]
    return chunks
