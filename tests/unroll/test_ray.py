"""Unrollers on a real Ray cluster of two nodes, each in a network namespace."""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import warm
from fake_policies import Constant
from fakes import Plant, PlantLog, wait_until
from folders import TESTS
from internal.unroll import UnrollOptions
from ray_lab import Lab, NoNamespaces, kill_group
from teams import Counter, StoppableCrew, noted
from training.safeguards import ledge

import alf_async
from alf_async import AsyncUnroller, ConfError, UnrollerError
from alf_async.unroll.ray.link import RayGroup


def open_lab(path, template):
    try:
        with (
            Lab(here={"desk": 1}, there={"robot_a": 1}, path=[path, TESTS]) as lab,
            pytest.MonkeyPatch.context() as patch,
        ):
            for name, value in lab.environment.items():
                patch.setenv(name, value)
            patch.setattr(warm, "template", template)
            yield lab
    except NoNamespaces as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="module")
def nodes_path(tmp_path_factory):
    """The nodes find modules here first."""
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def lab(nodes_path):
    """It has a template of its own, since no other may start processes in its namespace."""
    yield from open_lab(nodes_path, warm.template and warm.Template())


def on_the_robot(factory, **options):
    return AsyncUnroller(factory, Constant, **{"nodes": "robot_a", "ray_address": Lab.address, **options})


def gather_until(unroller, condition):
    parts, deadline = [], time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        parts.append(unroller.gather_unroll_results(timeout=0.05).rows)
    return parts


@pytest.mark.parametrize("name", ["action_filter", "base_policy", "emergency_stop", "is_unsafe"])
def test_the_gateway_unpickles_no_function_of_the_users(monkeypatch, name):
    monkeypatch.setattr("alf_async.unroll.ray.link.Child", child := Mock())
    RayGroup([SimpleNamespace(options=UnrollOptions(nodes="robot_a", **{name: print}))])
    options, _ = child.call_args.args[1].args
    assert getattr(options, name) is None


def test_a_short_cut_loses_nothing_and_a_long_one_stops_only_that_plant(lab, tmp_path, caplog):
    folder, limit = str(tmp_path), 5

    def open_plant():
        assert "ray" not in sys.modules
        assert os.getpriority(os.PRIO_PROCESS, 0) <= niceness
        is_robot = any(each.address == "10.77.0.2" for each in psutil.net_if_addrs()["cable"])
        return Plant(f"{folder}/{'robot' if is_robot else 'desk'}", episode=50)

    niceness = os.getpriority(os.PRIO_PROCESS, 0)
    robot, desk = PlantLog(tmp_path / "robot"), PlantLog(tmp_path / "desk")
    options = {"link_timeout": limit, "stop_timeout": 1, "on_lost_node": "continue", "max_env_steps": 1200}
    with on_the_robot(
        open_plant, nodes=["robot_a", "desk"], num_unrollers=2, step_interval=0.025, **options
    ) as unroller:
        unroller.update_parameter(Constant(1), wait=True)
        parts = [unroller.gather_unroll_results(10).rows]
        with lab.cut():
            cut_at = len(robot.times())
            unroller.update_parameter(Constant(2))
            parts += gather_until(unroller, lambda: len(robot.times()) > cut_at + 30)
            assert set(robot.actions()) == {1}
        parts += gather_until(unroller, lambda: robot.actions()[-1] == 2)
        safe_steps = len(robot.times())
        parts += gather_until(unroller, lambda: len(robot.times()) > safe_steps + 40)

        with lab.cut():
            cut_time = time.monotonic()
            parts += gather_until(unroller, lambda: "is lost" in caplog.text)
        parts += gather_until(unroller, lambda: unroller.finished)
    robot.assert_stopped_safely()
    desk.assert_stopped_safely()
    assert limit - 1 < robot.times("safe_stop")[0] - cut_time < limit + 1  # benchmarks/on_ray.py is exact
    assert "The node 'robot_a' is lost" in caplog.text
    assert unroller.stats().env_steps == 1200
    assert len(desk.times()) > 600

    rows = np.concatenate(parts)
    for source, least in [(0, safe_steps), (1, len(desk.times()))]:
        counts = rows[(rows["source"] == source) & (rows["step_type"] != 0)]["observation"][:, 0]
        assert len(counts) >= least
        assert counts.tolist() == list(range(1, len(counts) + 1))


def test_a_client_without_the_token_is_refused(lab, log, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    with pytest.raises(ConfError, match="needs its token"):
        on_the_robot(partial(Plant, log.path))
    assert log.events() == []


def test_the_plant_stops_safely_when_ray_ends_the_actor(lab, log):
    with on_the_robot(partial(Plant, log.path), step_interval=0.01) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(5)
        os.kill(unroller._links[0]._group.gateway.pid, signal.SIGKILL)  # Ray ends what a dead driver owned
        with pytest.raises(UnrollerError, match="Gateway to Ray failed"):
            gather_until(unroller, lambda: unroller.finished)
    wait_until(lambda: "close" in log.events(), "the plant is closed")
    log.assert_stopped_safely()


def test_camera_frames_cross_a_slow_link(lab):
    def open_camera():
        space = gym.spaces.Box(-np.inf, np.inf, (100_000,), np.float32)
        return gym.wrappers.TransformObservation(Plant(), lambda seen: np.full(space.shape, seen[0]), space)

    with lab.slowed(megabits=20), on_the_robot(open_camera, max_env_steps=8) as unroller:
        unroller.update_parameter(Constant(1))
        frames = unroller.gather_transitions(8).next_observation
    assert frames[:, -1].tolist() == list(range(1, 9))


def test_a_resume_that_is_not_answered_is_not_shown_as_a_pause(lab, log):
    with on_the_robot(partial(Plant, log.path), step_interval=0.01, link_timeout=30) as unroller:
        unroller.update_parameter(Constant(1), wait=True)
        unroller.pause()
        relay = psutil.Process(log.entries("open")[0][1]).parent()
        [plant] = [child for child in relay.children() if child.pid in log.pids()]
        plant.suspend()  # so that the node goes on answering "paused" after it has heard of the resume
        try:
            unroller.ask_to_pause(False)
            wait_until(lambda: not unroller.is_paused, "the pause is over", seconds=5)
        finally:
            plant.resume()


def test_the_plant_stops_while_the_relay_is_frozen(lab, log):
    with on_the_robot(partial(Plant, log.path), step_interval=0.01, link_timeout=2) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(20)
        (relay := psutil.Process(log.entries("open")[0][1]).parent()).suspend()
        try:
            wait_until(lambda: "close" in log.events(), "the plant is closed", seconds=8)
        finally:
            relay.resume()
        with pytest.raises(UnrollerError, match="heard nothing from the trainer"):
            gather_until(unroller, lambda: unroller.finished)
    log.assert_stopped_safely()


def test_a_nodes_unroller_is_not_the_kernels_first_victim_and_its_death_is_made_good_there(
    lab, log, tmp_path
):
    marker = tmp_path / "emergency"

    def stop():
        marker.write_text(str([each.address for each in psutil.net_if_addrs()["cable"]]))

    with on_the_robot(partial(Plant, log.path), step_interval=0.01, emergency_stop=stop) as unroller:
        unroller.update_parameter(Constant(1), wait=True)
        [pid] = log.pids()
        assert Path(f"/proc/{pid}/oom_score_adj").read_text() == Path("/proc/self/oom_score_adj").read_text()
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(UnrollerError, match="stopped by emergency_stop"):
            gather_until(unroller, lambda: unroller.finished)
    assert "10.77.0.2" in marker.read_text()


def test_the_plant_stops_safely_on_ray_kill(lab, log):
    def arm_in_the_relay(factory, events):
        import ray

        def kill(actor):
            wait_until(lambda: events().count("step") > 5, "the plant moves")
            ray.kill(actor)

        threading.Thread(target=kill, args=[ray.get_runtime_context().current_actor], daemon=True).start()
        return factory

    class Doomed(partial):
        def __reduce__(self):
            return arm_in_the_relay, (partial(Plant, log.path), log.events)

    with on_the_robot(Doomed(Plant), step_interval=0.01) as unroller:
        unroller.update_parameter(Constant(1))
        with pytest.raises(UnrollerError, match=r"(?s)'robot_a' is lost.*ray\.kill"):
            gather_until(unroller, lambda: unroller.finished)
    wait_until(lambda: "close" in log.events(), "the plant is closed")
    log.assert_stopped_safely()


def test_a_cluster_of_our_own_leaves_no_files(offline, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        with AsyncUnroller(Plant, Constant, nodes="robot_a"):
            assert list(Path(folder).glob("ray/session_2*"))
        assert not list(Path(folder).glob("ray/session_2*"))


def test_xqc_trains_on_a_node_and_acts_through_numpy(lab, runs):
    settings = [
        "unroll_nodes='robot_a'",
        f"unroll_ray_address={lab.address!r}",
        "unroll_step_interval=0.01",
        "num_env_steps=150",
        "initial_collect_steps=50",
    ]
    flags = [f"--conf_param=TrainerConfig.{each}" for each in [*settings, "compile_updates=False"]]
    run = runs.command("--conf=xqc_pendulum", f"--root_dir={runs.root_dir}", *flags).finish()
    assert (run.summary["env_steps"], run.summary["dropped_steps"]) == (150, 0)
    assert run.summary["updates"] > 0
    assert "through torch" not in run.output


def test_the_fallback_and_the_limits_hold_on_a_node(lab, tmp_path):
    guards = {"is_unsafe": ledge.near_the_edge, "fallback_policy": ledge.back_off}
    guards |= {"info_limits": {"place": (0, 0.75)}, "max_violations": 2}
    with on_the_robot(partial(ledge.Ledge, log := str(tmp_path / "motor")), **guards) as unroller:
        unroller.update_parameter(Constant(1))
        with pytest.raises(UnrollerError, match="have had 2 violations"):
            gather_until(unroller, lambda: False)
    assert ledge.motor(log)[1].tolist() == [1] * 3 + [-0.5] * 11 + [1] * 6 and ledge.was_stopped(log)


def test_a_resource_of_rays_own_is_refused(offline):
    with pytest.raises(ConfError, match="'GPU', which is no custom resource"):
        AsyncUnroller(Plant, Constant, nodes="GPU")


def test_what_is_missing_is_named(lab, tmp_path, monkeypatch):
    with pytest.raises(
        ConfError, match=r"No Ray node has the resource 'robot_b'.*10.77.0.2 has \{'robot_a': 1"
    ):
        on_the_robot(Plant, nodes="robot_b", start_timeout=15)
    with pytest.raises(ConfError, match=r"Cannot join a Ray cluster at 10.77.0.1:1"):
        on_the_robot(Plant, ray_address="10.77.0.1:1")
    (tmp_path / "only_here.py").write_text("def make(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfError, match="'robot_a' lacks the module 'only_here'"):
        on_the_robot(__import__("only_here").make)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT])
def test_the_plant_stops_when_the_trainer_is_signalled(lab, runs, number):
    run = runs.train(unroll_nodes="robot_a", unroll_ray_address=lab.address, unroll_link_timeout=3)
    run.wait_for_steps(100).signal(number)
    wait_until(lambda: "close" in run.log.events(), "the plant is closed")
    run.log.assert_stopped_safely()
    if number == signal.SIGSTOP:
        assert "heard nothing from the trainer" in run.signal(signal.SIGCONT).finish(1).output
    if number != signal.SIGKILL:
        run.process.wait(60)
        assert run.summary["replay_steps"] == run.steps


class TestInALabOfItsOwn:
    @pytest.fixture
    def lab(self, tmp_path):
        yield from open_lab(tmp_path, None)

    def test_a_dead_node_is_named_and_its_plant_stops(self, lab, log):
        with on_the_robot(
            partial(Plant, log.path), step_interval=0.01, link_timeout=2, stop_timeout=2
        ) as unroller:
            unroller.update_parameter(Constant(1))
            unroller.gather_transitions(5)
            kill_group(lab.robot)
            with pytest.raises(UnrollerError, match="The node 'robot_a' is lost"):
                gather_until(unroller, lambda: unroller.finished)
        log.assert_stopped_safely()


def test_another_version_is_refused(lab, nodes_path, monkeypatch, request):
    (other := nodes_path / "alf_async").mkdir()
    request.addfinalizer(partial(shutil.rmtree, other))
    (other / "__init__.py").touch()
    monkeypatch.syspath_prepend(Path(alf_async.__file__).parents[1])
    monkeypatch.chdir(nodes_path)
    with pytest.raises(ConfError, match=r"'robot_a' has alf_async .*source e3b0c442.*Install the same"):
        on_the_robot(Plant)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": ["a", "b"]}, "has 2 names, and num_unrollers is 1"),
        ({"ray_address": "auto"}, "needs nodes"),
        ({"nodes": "a", "ray_address": "ray://head:10001"}, "HOST:PORT"),
        ({"nodes": "a", "link_timeout": 0.01}, "link_timeout"),
    ],
)
def test_settings_that_cannot_work(offline, options, message):
    with pytest.raises(ConfError, match=message):
        AsyncUnroller(Plant, Constant, **options)


def test_several_agents_act_on_a_node(lab, tmp_path):
    crew = partial(StoppableCrew, {"red": [(0, 4)], "blue": [(1, 3)]}, wide=["blue"], log=tmp_path / "log")
    options = {"nodes": "robot_a", "ray_address": Lab.address, "step_interval": 0.005, "level_seeds": [7, 8]}
    with AsyncUnroller(crew, Counter, **options) as unroller:
        unroller.update_parameter(
            {name: Counter(*own[2:], len(name)) for name, own in unroller.policies.items()}
        )
        steps = unroller.gather_transitions(100)
    assert (steps["red"].reward.tolist(), steps["blue"].reward.tolist()) == ([3, 4, 5, 6] * 2, [4, 5] * 2)
    assert noted(tmp_path / "log", "reset") == [7, 8]
    assert [event for event, _ in noted(tmp_path / "log")[-2:]] == ["safe_stop", "close"]


def test_a_population_trains_with_its_unrollers_on_a_node(lab, runs):
    (runs.folder / "far.gin").write_text(
        "include 'ppo_cart_pole'\n"
        "TrainerConfig.num_env_steps = 4096\n"
        "TrainerConfig.unroll_nodes = 'robot_a'\n"
        f"TrainerConfig.unroll_ray_address = {Lab.address!r}\n"
        "create_environment.level_seeds = 10000\n"
    )
    flags = [
        "--search=PpoAlgorithm.learning_rate=[1e-8, 1e-3]",
        "--pbt_interval=2048",
        "--pbt_gap=0",
        "--max_parallel=1",
    ]
    runs.start([sys.executable, "-m", "alf_async.sweep", "--conf=far.gin", "--root_dir=all", *flags]).finish()
    summaries = [json.loads(path.read_text()) for path in runs.folder.glob("all/*/summary.json")]
    assert [(each["status"], each["env_steps"]) for each in summaries] == [("done", 4096)] * 2
    assert all("robot_a" in each["unroll_settings"]["TrainerConfig.unroll_nodes"] for each in summaries)
