"""What a learner is taught by unsafe states and violations."""

import numpy as np
import pytest
from fake_policies import CountingAlgorithm
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.config import TrainerConfig
from internal.core import ArraySpec, Layout
from internal.training import build_agent, learner_for
from training.safeguards.ledge import GUARDED, Ledge, motor, near_the_edge, train

from alf_async import StepType
from alf_async.algorithms import Update
from alf_async.core.safeguards import read_info_limits

GAMMA = 0.9
INFO = {"heat": ArraySpec((), np.dtype(float))}
PLAIN = Layout(Ledge.observation_space, Ledge.action_space)
LIMITS = {"heat": (0, 1)}
GUARDED_ROWS = Layout(
    PLAIN.observation_space, PLAIN.action_space, INFO, has_fallback=True, info_limits=read_info_limits(LIMITS)
)


class Spy(CountingAlgorithm):
    gamma = GAMMA

    def update(self, batch):
        self.batch = batch
        return Update({})


def episode(layout, rewards, unsafe_at=None):
    """Its observations count its rows in thousandths, from 0 or, where it is unsafe, from 0.8."""
    rows = layout.empty(len(rewards) + 1)
    rows["sequence"], rows["discount"], rows["reward"][1:] = np.arange(len(rows)), 1, rewards
    rows["step_type"][1:] = StepType.MID
    rows["observation"][:, 0] = rows["sequence"] / 1000 + 0.8 * (rows["sequence"] == unsafe_at)
    return rows


def taught(rows, steps=1, is_stored=False):
    """Returns the reward and the discount with which each row's step is learned."""
    settings = {"initial_collect_steps": 0, "mini_batch_size": 512, "mini_batch_length": steps + 1}
    config = TrainerConfig(algorithm_ctor=Spy, is_unsafe=near_the_edge, info_limits=LIMITS, **settings)
    agent = build_agent(config, PLAIN.observation_space, PLAIN.action_space, 1)
    learner = learner_for(agent, config, GUARDED_ROWS)
    (learner.restore if is_stored else learner.add)(rows)
    next(learner.train(0))
    batch = agent.algorithm.batch
    starts = (batch.observation[:, 0].numpy() * 1000).round().astype(int) % 100
    return dict(
        zip(starts.tolist(), zip(batch.reward.tolist(), batch.discount.tolist(), strict=True), strict=True)
    )


@settings(max_examples=25)
@given(st.lists(st.integers(-5, 5), min_size=6, max_size=6), st.integers(1, 3))
def test_becoming_unsafe_is_worse_than_any_return_so_far_whatever_the_sign_of_the_rewards(rewards, steps):
    rows = episode(GUARDED_ROWS, rewards, unsafe_at=4)
    rows["unsafe"][4] = True
    learned, returns = taught(rows, steps), [0]
    for reward in rewards:
        returns.append(reward + GAMMA * returns[-1])
    failure = learned[3][0] - rewards[3]
    assert failure < min(returns) and learned[3][1] == learned[4][1] == 0
    if steps > 1:
        assert learned[2] == pytest.approx((rewards[2] + GAMMA * (rewards[3] + failure), 0), abs=1e-4)
    assert learned[5] == pytest.approx((rewards[5], GAMMA))
    assert learned[0] == pytest.approx((np.polyval(rewards[:steps][::-1], GAMMA), GAMMA**steps), abs=1e-5)


def test_a_violation_is_a_tenth_of_a_failure():
    rows = episode(GUARDED_ROWS, [0] * 4)
    rows["violated"][2] = rows["unsafe"][4] = True
    learned = taught(rows)
    assert learned[1] == pytest.approx((learned[3][0] / 10, 0.9 * GAMMA)) and learned[3][0] < 0


def test_stored_steps_are_judged_by_todays_rules_and_a_key_that_they_lack_is_no_violation():
    learned = taught(episode(PLAIN, [0] * 4, unsafe_at=3), is_stored=True)
    assert [learned[at][1] for at in range(4)] == pytest.approx([GAMMA, GAMMA, 0, 0])
    rows = episode(GUARDED_ROWS, [0] * 3)
    rows["unsafe"], rows["env_info/heat"][2] = True, 5
    learned = taught(rows, is_stored=True)
    assert [learned[at][1] for at in range(3)] == pytest.approx([GAMMA, 0.9 * GAMMA, GAMMA])


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, -1])
@pytest.mark.parametrize(
    "guard", [GUARDED, ["TrainerConfig.info_limits = {'place': (0, 0.75)}"]], ids=["fallback", "limits"]
)
@pytest.mark.parametrize(("algorithm", "steps"), [("Xqc", 4000), ("Sac", 6000), ("Ppo", 40_000)])
def test_it_learns_to_stay_near_the_edge_and_short_of_it(runs, algorithm, steps, guard, offset):
    lines = [*guard, f"TrainerConfig.algorithm_ctor = @{algorithm}Algorithm"]
    defaults = {"initial_collect_steps": None, "mini_batch_size": None}
    run = train(runs, *lines, env={"offset": offset}, num_env_steps=steps, **defaults).finish()
    places = motor(run.motor)[0][-1000:]
    assert (places > 0.75).mean() < 0.05 and places.mean() > 0.4
