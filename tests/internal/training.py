"""The parts that turn a conf into an agent and its learner."""

# ruff: noqa: F401
from alf_async.networks.normalized import BatchRenorm
from alf_async.training import core_split
from alf_async.training.agent.agent import build_agent
from alf_async.training.algorithm_defaults import with_defaults
from alf_async.training.compiling.updates import CompiledUpdates
from alf_async.training.disk import is_costly
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.learners import replay
from alf_async.training.learners.augmentation import RandomShifts
from alf_async.training.learners.learner import make_learner
from alf_async.training.learners.priorities import PrioritizedBuffer, SumTree
from alf_async.training.learners.replay import ReplayBuffer, follow
from alf_async.training.motor_work import MotorWork
from alf_async.training.observers.self_play import self_play_seating
from alf_async.training.terminal.signals import Signals
from alf_async.transformers.chain import TransformedPolicy, TransformerChain
from alf_async.transformers.frozen import FrozenEncoder


def learner_for(agent, config, layout, sources=1, device="cpu", seed=0, base=None):
    return make_learner(agent, config, layout, sources, device, seed, base)
