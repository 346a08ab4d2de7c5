"""The floor's judgement: from the scores of a correction and of its base alone, how large it may be.

A score is a mean return. docs/reference/safeguards.md tells the rules, and benchmarks/floor_odds.py measures
how often they err.
"""

import logging
import math
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

_REMEMBERED_SCORES = 512
_WINDOWS = [2**power for power in range(10)]  # Few scores show a gross harm, and many a slight one.
_FEWEST_DIFFERENCES = 3  # between neighbouring scores, which tell the noise
# These are shares of the base's score. Exploration must be allowed to cost something, or none could begin.
_HARMLESS, _AS_GOOD = 0.03, 0.01
_GLITCH = 15  # times the usual difference
_CUT, _SMALLEST = 4, 1 / 32
_FEWEST_IN_A_CHECK, _MOST_IN_A_CHECK = 2, 8
_FEW_SCORES, _RECORD_SCORES = 4, 32
_TRIAL_SCORES, _MOST_DOUBLINGS = 4, 4

Scores: TypeAlias = list[tuple[bool, float]]  # oldest first; True marks the base's

_logger = logging.getLogger("alf_async")


@dataclass
class Floor:
    """Its fields are plain values, so that a checkpoint can hold them.

    A suspicion costs nothing but the correction's gain, since the base then drives. So it may come early,
    and the verdict waits for fresh scores of the base, which also show whether the plant has changed.
    """

    ceiling: float = 1.0  # the largest share of the correction that is let through
    scores: Scores = field(default_factory=list)
    unjudged: int = 0  # the newest of those, which came after the last verdict
    suspects: list[float] = field(default_factory=list)  # the correction's scores that are being checked
    fresh: list[float] = field(default_factory=list)  # the base's, in that check
    checked: tuple[float, float, float] = (1.0, 1.0, 0.0)  # the ceiling, the share and the noise before it
    trial: list[float] = field(default_factory=list)  # the scores at this ceiling
    setbacks: int = 0  # since the correction last proved itself; each doubles the length of a trial
    harm_is_new: bool = False  # at the last suspicion; whoever acts on it clears it
    cuts: int = 0  # in the whole run

    @property
    def base_scores(self) -> list[float]:
        return _of(self.scores, is_base=True)

    def alarming_score(self) -> float:
        """One score of the correction below this raises a suspicion by itself."""
        if not (base := self.base_scores):
            return -math.inf
        mean, error = float(np.mean(base)), self._known(_noise(self.scores)) * math.sqrt(1 + 1 / len(base))
        return mean - _HARMLESS * abs(mean) - _doubt(1) * error

    def _known(self, noise: float) -> float:
        """Just after a change of the plant, few scores tell the noise, and that of the check serves."""
        return self.checked[2] if noise == math.inf and self.checked[2] else noise

    def _is_harm_new(self) -> bool:
        """Whether the suspects follow a long record with nothing like them, as after a change of plant."""
        if self.harm_is_new and self.unjudged <= _RECORD_SCORES / 2:  # The last acquittal was a mistake.
            return True
        record = _of(self.scores, is_base=False)[: -len(self.suspects)][-_RECORD_SCORES:]
        is_long = len(record) >= _RECORD_SCORES / 4
        return is_long and bool(2 * min(record) > np.median(record) + np.mean(self.suspects))

    def start_anew(self, ceiling: float) -> None:
        """What the correction has earned so far no longer counts for it or against it."""
        self.ceiling, self.unjudged, self.suspects, self.fresh, self.trial = ceiling, 0, [], [], []

    def add(self, score: float, is_base: bool, share: float) -> None:
        """`share` is how far the correction has been phased in."""
        if self.suspects:
            if is_base and not self.ceiling:
                self._check(score)
            elif self.ceiling and not is_base:
                self._give_verdict([score], _lead([score], self.fresh, self.checked[2], _AS_GOOD) < -1.5)
            return
        self.scores = [*self.scores[1 - _REMEMBERED_SCORES :], (is_base, score)]
        self.unjudged += 1
        if self.ceiling and (found := self._worse_scores()):
            self.suspects, self.checked = found[0], (self.ceiling, min(share, self.ceiling), found[1])
            self.ceiling, self.harm_is_new = 0.0, self._is_harm_new()
            _logger.info("The correction may do worse than its base, which drives alone until that is known.")
        elif self.ceiling < 1 and is_base == (self.ceiling == 0):
            self.trial.append(score)
            self._grow()

    def _worse_scores(self) -> tuple[list[float], float] | None:
        """Returns the correction's newest scores and the noise, if they fall short by more than that."""
        for length in sorted({min(length, self.unjudged) for length in _WINDOWS}):
            window = self.scores[-length:]
            own, noise = _of(window, is_base=False), self._known(_noise(self.scores[:-length], window))
            # Only the base's newest scores show that the plant has changed in its favour.
            for base in filter(None, [self.base_scores, _of(window, is_base=True)] if own else []):
                is_still_worse = np.mean(own[-math.ceil(len(own) / 4) :]) < np.mean(base)
                if is_still_worse and _lead(own, base, noise, _HARMLESS) < -_doubt(min(len(own), len(base))):
                    return own, noise
        return None

    def _check(self, score: float) -> None:
        self.fresh.append(score)
        if len(fresh := self.fresh) < _FEWEST_IN_A_CHECK:
            return
        _, share, noise = self.checked
        lead = _lead(self.suspects, fresh, max(noise, float(np.std(fresh, ddof=1))), _HARMLESS)
        if -2 < lead < 0 and len(fresh) < _MOST_IN_A_CHECK:
            return
        # A good correction has a bad episode now and then, and scores from before a change say little.
        deserves_a_retrial = len(self.suspects) <= _FEW_SCORES or self._has_plant_changed()
        if lead < -1 and deserves_a_retrial and self.unjudged > _FEW_SCORES:
            self.ceiling = share / 2
        else:
            self._give_verdict(self.suspects, is_worse=lead < -1)

    def _has_plant_changed(self) -> bool:
        of_base = _noise([each for each in self.scores if each[0]])  # A good correction may have far less.
        noise = max(self.checked[2], of_base if of_base < math.inf else 0)
        return abs(_lead(self.fresh, self.base_scores, noise)) > 2.5

    def _give_verdict(self, own: list[float], is_worse: bool) -> None:
        fresh, (ceiling, share, noise) = self.fresh, self.checked
        if self._has_plant_changed():
            self.scores, self.checked = [], (ceiling, share, max(noise, float(np.std(fresh, ddof=1))))
        elif is_worse:  # Its scores would pass for noise.
            self.scores = [each for each in self.scores if each[0]]
        self.scores += [(True, each) for each in fresh]
        figures = f"it earned {np.mean(own):.4g}, and the base alone {np.mean(fresh):.4g}"
        if not is_worse:
            self.start_anew(self.ceiling or ceiling)  # After a retrial, it grows back from that size.
            _logger.info("The correction is not shown to be worse, and goes on: %s.", figures)
            return
        self.start_anew(share / _CUT if share / _CUT >= _SMALLEST else 0.0)
        self.setbacks, self.cuts = self.setbacks + 1, self.cuts + 1
        fate = f"shrinks to {self.ceiling:.0%} of its size" if self.ceiling else "is withdrawn"
        _logger.warning("The correction %s, since %s. It grows back as it earns its place.", fate, figures)

    def _grow(self) -> None:
        trial, base, noise = self.trial, self.base_scores, _noise(self.scores)
        has_won = bool(self.ceiling and base and len(trial) > 1 and _lead(trial, base, noise) > 2)
        if not (
            has_won or len(trial) >= _TRIAL_SCORES * 2 ** min(max(self.setbacks - 1, 0), _MOST_DOUBLINGS)
        ):
            return
        self.trial = []
        # A small correction gets the benefit of the doubt, since the noise hides its gain as well.
        if not self.ceiling or (base and _lead(trial, base, noise, _AS_GOOD) >= 2 * self.ceiling - 1):
            self.ceiling = min(max(2 * self.ceiling, _SMALLEST), 1.0)
            self.setbacks *= not has_won
            if self.ceiling == 1:
                _logger.info("The correction has earned its whole size again.")


def _of(scores: Scores, is_base: bool) -> list[float]:
    return [score for of_base, score in scores if of_base == is_base]


def _doubt(scores: int) -> float:
    """Returns the standard errors that a shortfall must exceed. Single scores have long tails."""
    return 2 + 2 / math.sqrt(scores)


def _noise(*stretches: Scores) -> float:
    """Returns the deviation of one score, or more if few scores tell it.

    It is taken from neighbours within a stretch, so neither learning nor a change between them swells it.
    """
    steps = np.concatenate(
        [np.diff(_of(each, is_base)[-64:]) for each in stretches for is_base in (True, False)]
    )
    if len(steps) < _FEWEST_DIFFERENCES:
        return math.inf
    # A glitch makes two huge steps, and so does a change within a score. Either would blind the floor.
    steps, sizes = np.sort(np.abs(steps)), np.abs([score for each in stretches for _, score in each])
    if usual := np.median(steps) or np.median(sizes) / 10:
        steps = steps[: max(steps.searchsorted(_GLITCH * usual), len(steps) - 2)]
    return math.sqrt(np.square(steps).mean() / 2) * (1 + 4 / len(steps))


def _lead(own: list[float], base: list[float], noise: float, allowance: float = 0.0) -> float:
    """Returns by how many standard errors the mean of `own` is ahead, once it has its allowance."""
    lead = float(np.mean(own) - np.mean(base) + allowance * abs(np.mean(base)))
    return lead / max(noise * math.sqrt(1 / len(own) + 1 / len(base)), 1e-30)
