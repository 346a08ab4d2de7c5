"""ALF's vocabulary for a step. Fields hold tensors inside a policy and NumPy arrays everywhere else."""

from typing import Any, Final, NamedTuple

from alf_async.core.nest import Nest


class StepType:
    """The types of a step. They are plain integers, since NumPy is slow to compare with an enum."""

    FIRST: Final = 0
    MID: Final = 1
    LAST: Final = 2


class TimeStep(NamedTuple):
    """What an env gave back from one `reset` (FIRST) or `step` (MID, LAST)."""

    step_type: Any
    reward: Any
    discount: Any  # 0 on termination; 1 otherwise, also at a time limit
    observation: Nest
    prev_action: Nest  # the action that led here; at FIRST the pose if there is a hold_action, else zeros
    env_id: Any
    env_info: Nest


class Committed(NamedTuple):
    """What a policy that gives chunks is told of the actions that are sent while it works."""

    actions: Nest  # entry i is for the same step as entry i of the chunk that is asked for
    count: Any  # how many are of the chunk in hand; the others are what is sent once that has run out
    delay: Any  # how many steps were taken during the last answer


class AlgStep(NamedTuple):
    """What a policy makes of a time step."""

    output: Nest  # the action, in the env's action space
    state: Nest = ()  # handed back to the policy at the next step
    info: Nest = ()  # recorded for the learner, such as a log-probability


class UnrollResult(NamedTuple):
    """One time step of one env, the policy's answer to it, and its timing in seconds."""

    time_step: TimeStep
    policy_step: AlgStep  # its state is left empty, since that is the next result's policy_state
    policy_state: Nest
    env_step_time: Any  # the time spent inside env.step, or inside env.reset at FIRST
    step_time: Any  # the time since the env.step before, or 0 if this episode has had none
    source: Any  # which env, counted over all unrollers
    sequence: Any  # counts this source's rows, dropped ones included
    policy_version: Any  # the version of the weights that chose policy_step
    time: Any  # when env.step or env.reset was called: Unix time, advanced by the monotonic clock
    lateness: Any  # how long after its deadline env.step was called
