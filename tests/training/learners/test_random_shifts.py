import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.config import TrainerConfig
from internal.core import Layout
from internal.training import RandomShifts, with_defaults
from training.learners.test_learners import OffPolicySpy, OnPolicySpy, build

from alf_async import StepType
from alf_async.algorithms import DqnAlgorithm, SacAlgorithm, Update, XqcAlgorithm

# The shape around the height and the width.
FORMS = [((), ()), ((3,), ()), ((), (3,)), ((2, 1), ()), ((2,), (3,))]


@given(st.sampled_from(FORMS), st.integers(10, 14), st.integers(10, 14), st.sampled_from([0.1, 0.25]))
def test_each_image_is_a_crop_of_its_padded_self_and_all_shifts_occur(form, height, width, share):
    shape, down = (*form[0], height, width, *form[1]), len(form[0])
    space = spaces.Dict(eye=spaces.Box(0, 255, shape, np.uint8), joints=spaces.Box(0, 1, (4, 4)))
    image, joints = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), torch.rand(600, 4, 4)
    shifted = RandomShifts(space, share, np.random.default_rng(0))(
        {"eye": torch.from_numpy(image).expand(600, *shape), "joints": joints}
    )
    most = int(share * min(height, width))
    expected = {
        image.take(np.arange(height) + y, down, mode="clip")
        .take(np.arange(width) + x, down + 1, mode="clip")
        .tobytes()
        for y in range(-most, most + 1)
        for x in range(-most, most + 1)
    }
    assert {each.tobytes() for each in shifted["eye"].numpy()} == expected
    assert shifted["joints"] is joints


def test_only_xqc_has_it_by_default():
    shares = [
        with_defaults(TrainerConfig(), c).image_shift for c in (XqcAlgorithm, SacAlgorithm, DqnAlgorithm)
    ]
    assert shares == [0.05, 0, 0]


@pytest.mark.parametrize("ctor", [OffPolicySpy, OnPolicySpy])
@pytest.mark.parametrize(("share", "places"), [(0.0, 1), (0.1, 9)])
def test_the_algorithm_gets_shifted_images(ctor, share, places):
    layout = Layout(spaces.Box(0, 255, (10, 10), np.uint8), spaces.Discrete(2))
    rows = layout.empty(200)
    rows["sequence"], rows["step_type"][1:], rows["observation"][:, 5, 5] = np.arange(200), StepType.MID, 1
    agent, learner = build(ctor, layout=layout, image_shift=share, replay_buffer_length=400)
    agent.algorithm.update = lambda batch: agent.algorithm.seen.append(batch) or Update({})
    learner.add(rows)
    next(learner.train(1))
    assert agent.algorithm.seen[0].observation.any(0).sum() == places
