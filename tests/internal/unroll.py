"""The unroller's parts. unrollers.py builds unrollers and runners from them."""

# ruff: noqa: F401
from alf_async.unroll.inference.chunks import ActionPlan, ChunkRunner
from alf_async.unroll.inference.service import batch_closes_at
from alf_async.unroll.options import Internal, UnrollOptions
from alf_async.unroll.plant.outcome import new_records
from alf_async.unroll.policy.call import probe
from alf_async.unroll.policy.compiled.runner import make_compiled_runner
from alf_async.unroll.policy.runner import Answer, TorchRunner
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader, WeightsPacker
from alf_async.unroll.process.channel import Channel
from alf_async.unroll.realtime.descriptors import EventTally, PipeTally, TokenPipe, wait_readable
from alf_async.unroll.realtime.machine import cpu_quota, memory_left, usable_cores
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import POLL_SECONDS, Pacer, PeriodCounter
from alf_async.unroll.realtime.watchdog import Activity, Heartbeat, Watchdog
from alf_async.unroll.spec import HostedPolicy, UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.start import start_sync
from alf_async.unroll.status import Status
from alf_async.unroll.tick import State
