"""Whatever was learned or recorded on one plant is matched to today's by name, and its rate is compared."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from internal.core import Layout, PlantDescription, require_same_spaces
from internal.saved import TrainedBase, Transfer, open_run
from run_files import amend_checkpoint, newest_checkpoint
from tools.export.export_support import BOX, VECTOR, save_run
from training.head_start.cues import store
from training.head_start.test_other_runs import messages, trained  # noqa: F401
from training.learners.test_learners import OffPolicySpy, build
from unrollers import SyncUnroller

from alf_async import ConfError, StepType, create_algorithm

UNIT = spaces.Box(-1, 1, (1,))
NAMES = ("lift", "brake")


class Motors(gym.Env):
    """It lists its sensors and motors in any order, and always reads the same."""

    def __init__(self, order=NAMES, log=None):
        self.observation_space = self.action_space = spaces.Dict([(name, UNIT) for name in order])
        self._order, self._log, self._steps = list(order), log, 0

    def reset(self, *, seed=None, options=None):
        return {name: np.float32([0.9 if name == "lift" else -0.4]) for name in self._order}, {}

    def step(self, action):
        assert list(action) == self._order
        if self._log:
            with open(self._log, "a") as file:
                print(*(action[name][0] for name in NAMES), file=file)
        self._steps += 1
        return self.reset()[0], 0.0, False, self._steps % 5 == 0, {}


gym.register("Motors-v0", Motors)


def motors_run(root):
    _, agent = save_run(root, "Sac", Motors().observation_space, Motors().action_space, "")
    amend_checkpoint(root, counters=newest_checkpoint(root)["counters"] | {"updates": 9})
    return agent


def commands(policy, order, **options):
    with SyncUnroller(lambda: Motors(order), lambda: policy, greedy=True, **options) as unroller:
        unroller.update_parameter(policy)
        rows = unroller.gather_unroll_results(3).rows
    return np.float32([rows[f"action/{name}"][0, 0] for name in NAMES])


def test_a_trained_base_finds_its_entries_by_name(tmp_path):
    expected = commands(motors_run(tmp_path / "run").policy, NAMES)
    env = Motors(NAMES[::-1])
    layout = Layout(env.observation_space, env.action_space)
    row = layout.empty(1)
    for name, value in env.reset()[0].items():
        row[f"observation/{name}"] = value
    action = TrainedBase.read(str(tmp_path / "run"))(layout, row)()
    assert abs(expected[0] - expected[1]) > 0.01
    np.testing.assert_allclose([action[name].item() for name in NAMES], expected, atol=1e-5)


def test_init_from_refuses_motors_that_it_cannot_match(tmp_path):
    motors_run(tmp_path / "run")
    plant = PlantDescription(Motors().observation_space, Motors(("brake", "winch")).action_space)
    with pytest.raises(ConfError, match="matched by name"):
        Transfer(str(tmp_path / "run")).fill(
            create_algorithm(plant.observation_space, plant.action_space), plant
        )


def test_envs_of_one_run_must_agree_in_their_order():
    with pytest.raises(ConfError, match="in the same order"):
        require_same_spaces(Motors(), Motors(NAMES[::-1]))


def test_each_motor_gets_its_own_command_after_the_env_lists_them_in_another_order(runs):
    (runs.folder / "conf.gin").write_text(
        "create_environment.env_name = 'training.head_start.test_plant_description:Motors-v0'\n"
        "TrainerConfig.algorithm_ctor = @SacAlgorithm\nSacAlgorithm.actor_hidden_sizes = (8,)\n"
        "TrainerConfig.initial_collect_steps = 10\nTrainerConfig.mini_batch_size = 4\n"
        "TrainerConfig.async_unroll = False\nTrainerConfig.random_seed = 1\n"
    )

    def command(name, root, order, *flags, **settings):
        log = runs.folder / f"motors{len(list(runs.folder.glob('motors*')))}"
        lines = [f"TrainerConfig.{key}={value!r}" for key, value in settings.items()]
        lines.append(f"create_environment.env_kwargs={ {'order': order, 'log': str(log)} }")
        flags = [*flags, f"--root_dir={root}", *(f"--conf_param={line}" for line in lines)]
        output = runs.start([sys.executable, "-m", f"alf_async.{name}", *flags]).finish().output
        return np.loadtxt(log)[0], output

    swapped, conf = NAMES[::-1], "--conf=conf.gin"
    command("train", "root", NAMES, conf, num_env_steps=30, unroll_step_interval=0.002)
    expected = commands(TrainedBase.read(str(runs.root_dir)).policy, NAMES)
    assert abs(expected[0] - expected[1]) > 0.01
    # These launches learn nothing, so the policy that they store is the first one's.
    idle = {"initial_collect_steps": 1000, "unroll_step_interval": 0.004}
    told = "were taken at 500 Hz (0.002 s), and these are taken at 250 Hz"
    assert told in command("train", "next", swapped, conf, num_env_steps=5, init_from="root", **idle)[1]
    assert told in command("train", "root", swapped, conf, num_env_steps=35, **idle)[1]
    for root in ("root", "next"):
        sent, _ = command("play", root, swapped, "--num_episodes=1")
        np.testing.assert_allclose(sent, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("then", "now", "words"),
    [
        (0.02, 0.1, "taken at 50 Hz (0.02 s), and these are taken at 10 Hz"),
        (0.0, 0.1, "taken with no step interval, and these are taken at 10 Hz"),
        (0.033, 1 / 30, None),
    ],
)
@pytest.mark.parametrize("use", ["base_policy", "play", "prior_data"])
def test_another_rate_is_told(tmp_path, caplog, use, then, now, words):
    root = tmp_path / "run"
    if use == "prior_data":
        recording(root, VECTOR, 1.0, then)
        build(OffPolicySpy, layout=Layout(VECTOR, BOX), prior_data=str(root), unroll_step_interval=now)
    else:
        trained(root, "Sac")
        amend_checkpoint(root, limits={"step_interval": then})
        if use == "play":
            open_run(root).agent(VECTOR, BOX, now)
        else:
            TrainedBase.read(str(root)).require_fit(PlantDescription(VECTOR, BOX, now))
    assert words in caplog.text if words else "Hz" not in caplog.text


def recording(root, space, value, interval=0.0):
    rows = (layout := Layout(space, BOX)).empty(9)
    rows["sequence"], rows["step_type"][1:], rows["observation"] = range(9), StepType.MID, value
    rows["prev_action"] = BOX.low
    store(root, layout, rows)
    settings = {"TrainerConfig.unroll_step_interval": repr(interval)}
    (root / "summary.json").write_text(json.dumps({"unroll_settings": settings}))
    return str(root)


def test_a_run_in_radians_is_refused_for_an_env_in_degrees(tmp_path):
    radians, degrees = (spaces.Box(-bound, bound, (3,)) for bound in (np.pi, 180))
    with pytest.raises(ConfError, match=r"-3.142 to 3.142, and in the env -180 to 180.*other units"):
        build(OffPolicySpy, layout=Layout(degrees, BOX), prior_data=recording(tmp_path / "a", radians, 1.0))
    # These bounds were only wrong, or lax, and have been put right.
    for name, old, new, value in [("b", radians, degrees, 90.0), ("c", degrees, radians, 1.0)]:
        agent, learner = build(
            OffPolicySpy, layout=Layout(new, BOX), prior_data=recording(tmp_path / name, old, value)
        )
        next(learner.train(1))
        assert (agent.algorithm.seen[0].observation == value).all()
