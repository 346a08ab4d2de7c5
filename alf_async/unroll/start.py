"""Starts the unrollers of a spec, with the runners and in the place that suit it."""

import dataclasses
from collections.abc import Iterator

from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.inference.background import BackgroundHost, SlowBaseHost
from alf_async.unroll.inference.server import served_links
from alf_async.unroll.link import Link
from alf_async.unroll.policy.compiled.runner import make_compiled_runner
from alf_async.unroll.policy.numpy_replay.runner import make_numpy_runner
from alf_async.unroll.policy.runner import RunnerFactory
from alf_async.unroll.ray.link import RayGroup
from alf_async.unroll.realtime.machine import usable_cores
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.spawned import ProcessLink
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.sync import SyncGroup

# Tried in turn, after any that the spec names. A policy that none of them takes runs in torch.
RUNNER_FACTORIES: list[RunnerFactory] = [make_numpy_runner]
# With a longer interval, the microseconds that Numba saves are not worth its memory and its time to load.
_COMPILED_UNDER_SECONDS = 0.001


def start_async(spec: UnrollSpec) -> UnrollerGroup:
    return UnrollerGroup(spec.options, spawn_links(spec))


def start_sync(spec: UnrollSpec, clock: Clock | None = None) -> UnrollerGroup:
    """Starts ticks that take turns in this process, which therefore never use a policy server."""
    return SyncGroup(_equipped(spec), clock or Clock())


def spawn_links(spec: UnrollSpec) -> Iterator[Link]:
    specs = _equipped(spec).for_each_unroller()
    if spec.options.nodes:
        yield from RayGroup(specs).links
    else:
        yield from served_links(specs) if spec.options.inference == "server" else map(ProcessLink, specs)


def _equipped(spec: UnrollSpec) -> UnrollSpec:
    options = spec.options
    if options.cores and not options.ray_address:
        spec = spec.with_options(policy_cores=sorted({*usable_cores()} - {*options.cores}))
    if options.is_in_background:
        spec = dataclasses.replace(spec, host=SlowBaseHost if options.has_slow_base else BackgroundHost)
    compiled = [make_compiled_runner] if options.step_interval < _COMPILED_UNDER_SECONDS else []
    return dataclasses.replace(spec, runner_factories=[*spec.runner_factories, *compiled, *RUNNER_FACTORIES])
