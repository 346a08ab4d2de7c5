"""How many rows a buffer gets."""

import logging

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.realtime.memory import available_memory, describe_bytes
from alf_async.replay.buffer import MAX_CAPACITY

_log = logging.getLogger("alf_async")

_SETTING = "TrainerConfig.replay_buffer_length"
_FAIR_SHARE = 0.5  # of the available memory; a default goes beyond it only to reach _ENOUGH_ROWS
_LARGEST_SHARE = 0.8
_ENOUGH_ROWS = 100_000


def choose_capacity(
    config: TrainerConfig,
    num_sources: int,
    row_bytes: int,
    default: int,
    least: int,
    agents: int = 1,
    memory_share: float = 1.0,
) -> int:
    """Counts the rows of all sources. With fewer than `least`, nothing could be learned.

    Each of the `agents` makes a row of each env step. The buffers of several policies each get a
    `memory_share`: an empty buffer takes no memory, so every one of them would find it all free.
    """
    memory = int(available_memory() * memory_share)
    fitting = min(memory // row_bytes, MAX_CAPACITY)
    # The shortest episodes make two rows of each step. Pages that are never written cost nothing.
    likely = config.num_env_steps * agents + num_sources if config.num_env_steps else MAX_CAPACITY
    most = max(2 * (likely + num_sources), least)

    if config.replay_buffer_length is None:
        fair = max(int(fitting * _FAIR_SHARE), min(int(fitting * _LARGEST_SHARE), _ENOUGH_ROWS))
        rows = max(min(default, fair), least)
        advice = "Use smaller observations or fewer envs."
    else:
        rows = config.replay_buffer_length * num_sources
        if rows < least:
            raise ConfError(
                f"TrainerConfig.replay_buffer_length is {config.replay_buffer_length}, too short to learn "
                f"from with these settings. Set it to {-(-least // num_sources)} or more.",
                setting=_SETTING,
            )
        advice = f"Set TrainerConfig.replay_buffer_length to {fitting // num_sources} or less, or to None."

    filled = min(rows, likely)
    if filled > fitting:
        raise ConfError(
            f"Replay needs {describe_bytes(filled * row_bytes)} of memory for {filled:,} rows, "
            f"and {describe_bytes(memory)} are free{' for this policy' * (memory_share < 1)}. {advice}",
            setting=_SETTING,
        )
    if config.replay_buffer_length is None and rows < min(default, likely):
        _log.info(
            "Replay is limited to %d rows, %s, to fit in memory.", rows, describe_bytes(rows * row_bytes)
        )
    return min(rows, most, fitting)
