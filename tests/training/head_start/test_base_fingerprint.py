"""Which changes make a base policy another one."""

import dataclasses
import functools
import sys

import pytest
import torch
from internal.training import load_run_conf

from alf_async.training.base_fingerprint import base_fingerprint, fingerprint

CONF = '''
import functools, logging, time
import numpy as np
import alf_async as alf
import gains

BEGAN, OFFSET, log = time.time(), 0.1, logging.getLogger("arm")

def smooth(value, share=0.5):
    return share * value

@alf.configurable
class Controller:
    """Docs."""
    DAMPING = 2

    def __init__(self, gain=1, weights="WEIGHTS"):
        self._then, self._noise = time.monotonic(), np.random.default_rng()
        self._table = np.arange(3)

    def __call__(self, observation):
        """More docs."""
        log.debug("called")  # a comment
        return [smooth(x) * gains.P + OFFSET + np.sin(time.time() - BEGAN) for x in observation]

alf.config("Controller", gain=3)
alf.config("create_environment", env_name="Pendulum-v1")
alf.config("TrainerConfig", algorithm_ctor=alf.algorithms.SacAlgorithm, base_policy=BASE)
'''
SAME = [("Docs.", "Other docs."), ("More docs.", "Others."), ("# a comment", "\n\n"), ("I = 1", "I = 2")]
OTHER = [
    ("OFFSET, log = time.time(), 0.1", "OFFSET, log = time.time(), 0.2"),
    ("share=0.5", "share=0.6"),
    ("share * value", "share + value"),
    ("DAMPING = 2", "DAMPING = 3"),
    ("gain=3", "gain=4"),
    ("np.sin", "np.cos"),
    ("P = 1", "P = 22"),
    ("trained", "trained again"),
]


@pytest.mark.parametrize(
    "base", ["Controller", "Controller()", "functools.partial(Controller, weights='WEIGHTS')"]
)
def test_only_what_can_change_its_actions_counts(tmp_path, base, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def print_of(old="", new=""):
        conf = CONF.replace("BASE", base).replace("WEIGHTS", str(tmp_path / "arm.npz"))
        for name, text in {"conf.py": conf, "gains.py": "P = 1\nI = 1", "arm.npz": "trained"}.items():
            (tmp_path / name).write_text(text.replace(old, new) if old else text)
        sys.modules.pop("gains", None)
        return base_fingerprint(load_run_conf(tmp_path / "conf.py"))

    first = print_of()
    assert [change for change in [(), *SAME] if print_of(*change) != first] == []
    assert [change for change in OTHER if print_of(*change) == first] == []


def test_the_values_in_a_closure_or_a_partial_count():
    def with_gain(gain):
        return lambda observation: gain * observation

    assert fingerprint(with_gain(1)) == fingerprint(with_gain(1)) != fingerprint(with_gain(2))
    assert fingerprint(functools.partial(max, 1)) != fingerprint(functools.partial(max, 2))


class Settings:
    def __init__(self, gain):
        self.values = {"gain": gain}

    def __getattr__(self, name):
        return self.values[name]


@dataclasses.dataclass(slots=True)
class Gains:
    gain: float


def scripted(gain):
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(network.weight, gain)
    return torch.jit.script(network)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        Settings,
        Gains,
        scripted,
        lambda gain: (gain * torch.eye(2)).to_sparse(),
        lambda gain: (gain, torch.nn.UninitializedParameter()),
    ],
)
def test_a_base_may_hold_any_object(make):
    def print_of(gain):
        held = make(gain)
        return fingerprint(lambda observation: held)

    assert print_of(1.0) == print_of(1.0) != print_of(2.0)
