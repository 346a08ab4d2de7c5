"""Starts the unrollers of a spec, with the runners and in the place that suit it."""

import dataclasses
from collections.abc import Iterator

from alf_async.backends.numpy_replay.runner import make_numpy_runner
from alf_async.backends.ray.link import RemoteGroup
from alf_async.policy.runner import RunnerFactory
from alf_async.realtime.pacer import Clock
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.link import Link
from alf_async.unroll.process_link import ProcessLink
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.sync import SyncGroup

# Tried in turn, after any that the spec names. A policy that none of them takes runs in torch.
RUNNER_FACTORIES: list[RunnerFactory] = [make_numpy_runner]


def start_async(spec: UnrollSpec) -> UnrollerGroup:
    return UnrollerGroup(spec.options, spawn_links(spec))


def start_sync(spec: UnrollSpec, clock: Clock | None = None) -> UnrollerGroup:
    return SyncGroup(_with_runners(spec), clock or Clock())


def spawn_links(spec: UnrollSpec) -> Iterator[Link]:
    specs = _with_runners(spec).for_each_unroller()
    yield from RemoteGroup(specs).links if spec.options.nodes else map(ProcessLink, specs)


def _with_runners(spec: UnrollSpec) -> UnrollSpec:
    return dataclasses.replace(spec, runner_factories=[*spec.runner_factories, *RUNNER_FACTORIES])
