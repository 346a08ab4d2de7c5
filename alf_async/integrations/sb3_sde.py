"""When gSDE draws a new exploration matrix."""

from dataclasses import dataclass

from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit


@dataclass
class SdeSchedule:
    """At the start of each rollout, and every `sample_freq` steps within it.

    Rollouts are counted here, on the env's steps, since the learner's own begin late when it lags.
    """

    train_freq: TrainFreq
    sample_freq: int
    _steps: int = 0  # of this rollout
    _episodes: int = 0  # that have ended in this rollout

    def advance(self, begins_episode: bool) -> bool:
        """Counts a step, and returns whether its action needs a new matrix."""
        self._episodes += begins_episode and self._steps > 0
        collected = self._steps if self.train_freq.unit == TrainFrequencyUnit.STEP else self._episodes
        if collected >= self.train_freq.frequency:
            self._steps = self._episodes = 0
        is_due = self._steps % self.sample_freq == 0 if self.sample_freq > 0 else self._steps == 0
        self._steps += 1
        return is_due
