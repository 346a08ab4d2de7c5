import os
import sys
from functools import partial

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import act, sample, time_step
from commands import export_policy
from folders import FIXTURES
from gymnasium import spaces
from internal.config import LOADER, TrainerConfig
from internal.core import PlantDescription
from internal.saved import Transfer
from internal.training import FrozenEncoder, build_agent, learner_for
from run_files import amend_checkpoint, newest_checkpoint, stored_rows
from runs.recordings import record
from tools.export.export_support import save_run, unroll
from torch import nn
from training.cameras.eyes import HAND, SEEN, Counted, TwoCameras
from training.learners.test_learners import OffPolicySpy
from unrollers import SyncUnroller

from alf_async import ConfError
from alf_async.algorithms import PpoAlgorithm, Update, XqcAlgorithm
from alf_async.transformers import FrameStacker

FRONT = SEEN["front"]
# Weights and rows of SMALL_XQC with the encoder `ramp`. Never write them again.
FIXTURE = FIXTURES / "frozen_encoder_v1"
SMALL_XQC = partial(XqcAlgorithm, actor_hidden_sizes=(4,), critic_hidden_sizes=(4,), num_bins=4)


def ramp():
    """Its weights depend on no random generator."""
    layer = nn.Conv2d(3, 2, 1, bias=False)
    layer.weight.data = torch.arange(6.0).reshape(2, 3, 1, 1)
    return layer


def agent_of(encoder, ctor=XqcAlgorithm, **settings):
    config = TrainerConfig(algorithm_ctor=ctor, frozen_encoder=encoder, initial_collect_steps=0, **settings)
    return build_agent(config, SEEN, HAND, 1), config


def played(encoder, ctor=XqcAlgorithm, **settings):
    """Two episodes, which are 22 rows."""
    agent, _ = agent_of(encoder, ctor, **settings)
    with SyncUnroller(TwoCameras, lambda: agent_of(encoder, ctor, **settings)[0].policy) as unroller:
        unroller.update_parameter(agent)
        return unroller.layout, unroller.gather_unroll_results(22).rows


def spied_batch(encoder, layout, rows, **settings):
    agent, config = agent_of(encoder, OffPolicySpy, mini_batch_size=500, **settings)
    agent.algorithm.update = lambda batch: agent.algorithm.seen.append(batch) or Update({})
    learner = learner_for(agent, config, layout)
    learner.add(rows)
    next(learner.train(1))
    return agent, agent.algorithm.seen[0]


def test_the_learner_encodes_only_the_frames_that_the_policy_did_not(tmp_path):
    layout, rows = played(Counted)
    log = tmp_path / "frames"
    agent, batch = spied_batch(lambda: Counted(log=log), layout, rows)
    assert log.stat().st_size == 2 * 2  # the cameras, at the two episodes' ends
    for seen in (batch.observation, batch.next_observation):
        places = [
            np.flatnonzero((rows["observation/joints"] == each).all(1))[0] for each in seen["joints"].numpy()
        ]
        for camera in ("front", "wrist"):
            expected = agent.frozen_encoder(
                (camera,), torch.from_numpy(rows[f"observation/{camera}"][places])
            )
            torch.testing.assert_close(seen[camera], expected)
    assert {10, 21} <= set(places)


@pytest.mark.parametrize(("recorded_with", "encoded"), [(Counted, 4), (lambda: Counted(2.0), 44), (None, 44)])
def test_prior_data_keeps_its_features_only_if_they_are_this_encoders(tmp_path, recorded_with, encoded):
    prior_layout, rows = played(recorded_with)
    prior, log = record(tmp_path / "prior", [rows], prior_layout), tmp_path / "frames"
    agent, batch = spied_batch(lambda: Counted(log=log), played(Counted)[0], rows[:0], prior_data=str(prior))
    assert log.stat().st_size == encoded
    frames = torch.from_numpy(rows["observation/front"].copy())
    assert (
        torch.cdist(batch.observation["front"], agent.frozen_encoder(("front",), frames)).amin(1).max() < 1e-3
    )


@pytest.mark.parametrize("ctor", [XqcAlgorithm, PpoAlgorithm])
def test_it_learns_from_stacks_of_features_and_leaves_the_network_alone(ctor):
    settings = {"data_transformer_ctor": FrameStacker, "mini_batch_size": 8}
    layout, rows = played(Counted, ctor, **settings)
    agent, config = agent_of(Counted, ctor, **settings)
    frames = torch.from_numpy(rows["observation/front"].copy())
    before = agent.frozen_encoder(("front",), frames)
    learner = learner_for(agent.train(), config, layout)
    learner.add(rows)
    assert list(learner.train(1))
    assert agent.frozen_encoder(("front",), frames).equal(before)
    assert not [key for key in agent.policy.state_dict() | agent.state_dict() if key.endswith("gain")]


def test_init_from_keeps_the_actions_of_a_camera_policy_that_gains_a_reading(tmp_path):
    conf, wider = "TrainerConfig.algorithm_ctor = @XqcAlgorithm", spaces.Dict({**SEEN, "a": SEEN["joints"]})
    with LOADER.set_aside():
        _, old = save_run(tmp_path / "run", "Xqc", SEEN, HAND, "")
    amend_checkpoint(tmp_path / "run", counters={"updates": 1}, policy_conf=conf)
    new = build_agent(TrainerConfig(algorithm_ctor=XqcAlgorithm), wider, HAND, 1)
    assert Transfer(str(tmp_path / "run")).fill(new, PlantDescription(wider, HAND))
    step = time_step(sample(wider, 5))
    before, after = (act(agent.eval().policy.predict_step, step) for agent in (old, new))
    torch.testing.assert_close(after, before, atol=1e-4, rtol=1e-4)


def test_an_unroller_with_other_weights_is_refused_before_it_moves():
    agent, config = agent_of(lambda: Counted(2.0))
    with pytest.raises(ConfError, match="other weights in the unroller"):
        learner_for(agent, config, played(Counted)[0])


def test_a_stored_checkpoint_and_stored_features_still_belong_to_their_encoder():
    agent, _ = agent_of(ramp, SMALL_XQC)
    agent.load_state_dict(newest_checkpoint(FIXTURE)["agent"])
    rows, encoder = stored_rows(FIXTURE), agent.frozen_encoder
    for index, camera in enumerate(["front", "wrist"]):
        features = encoder((camera,), torch.from_numpy(rows[f"observation/{camera}"].copy()))
        np.testing.assert_allclose(rows[f"policy_info/{encoder.key}/{index}"], features, rtol=1e-4)


def test_each_kind_of_frame_arrives_as_rgb_from_0_to_1():
    picture = torch.rand(2, 3, 8, 10).mul(255).round()
    cases = [
        (spaces.Box(0, 255, (8, 10, 3), np.uint8), picture.movedim(1, 3).byte(), picture),
        (spaces.Box(0, 1, (3, 8, 10)), picture / 255, picture),
        (spaces.Box(-1, 1, (3, 8, 10)), picture / 127.5 - 1, picture),
        (spaces.Box(0, 255, (8, 10), np.uint8), picture[:, 0].byte(), picture[:, [0, 0, 0]]),
        (spaces.Box(0, 255, (8, 10, 1), np.uint8), picture[:, 0, ..., None].byte(), picture[:, [0, 0, 0]]),
    ]
    for space, frames, expected in cases:
        torch.testing.assert_close(FrozenEncoder(space, nn.Flatten())((), frames), expected.flatten(1) / 255)


def test_the_options_choose_cameras_and_sizes():
    space = FrozenEncoder(SEEN, nn.Identity(), fields=["front"], grid=2).feature_space(SEEN)
    assert (space["front"].shape, space["wrist"]) == ((12,), SEEN["wrist"])
    assert FrozenEncoder(FRONT, nn.Flatten(), image_size=(4, 5)).feature_space(FRONT).shape == (60,)


@pytest.mark.parametrize(
    ("space", "source", "options", "words"),
    [
        (SEEN["joints"], Counted, {}, "no image"),
        (SEEN, Counted, {"fields": ["front", "joints"]}, "'joints', which holds no image"),
        (spaces.Box(0, 255, (4, 16, 16), np.uint8), Counted, {}, "FrameStacker"),
        (FRONT, lambda: "resnet", {}, "must make a torch.nn.Module"),
        (FRONT, nn.Linear(3, 3), {}, r"fails on observation, of shape \(16, 24, 3\)"),
        (FRONT, nn.Flatten(), {"grid": 2}, "grid needs"),
        (FRONT, "./absent", {}, "there is no folder"),
        (FRONT, "", {}, "there is no folder"),
    ],
)
def test_what_cannot_work_is_refused(space, source, options, words):
    with pytest.raises(ConfError, match=words):
        FrozenEncoder(space, source, **options)


def test_without_timm_the_message_gives_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ConfError, match=r"\[vision\]"):
        FrozenEncoder(FRONT, "timm/resnet18.a1_in1k")


@pytest.mark.system
def test_a_timm_model_loads_from_a_folder_and_gets_its_own_normalisation(tmp_path):
    import torchvision_beside_cpu_torch  # noqa: F401
    from timm import create_model
    from timm.models._hub import save_for_hf

    model = create_model("resnet10t").eval()
    save_for_hf(model, tmp_path / "model", safe_serialization=True)
    frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    maps = model.forward_features((frames.movedim(3, 1) / 255 - mean) / std)
    for grid, expected in [(1, maps.mean((2, 3))), (2, maps.flatten(1))]:
        encoder = FrozenEncoder(spaces.Box(0, 255, (64, 64, 3), np.uint8), str(tmp_path / "model"), grid=grid)
        torch.testing.assert_close(encoder((), frames), expected)
    with pytest.raises(ConfError, match="timm cannot load"):
        FrozenEncoder(FRONT, str(tmp_path))


@pytest.mark.system
@LOADER.set_aside()
def test_an_exported_policy_holds_the_network(tmp_path):
    conf = "import training.cameras.eyes\nTrainerConfig.frozen_encoder = @counted"
    steps = unroll(*save_run(tmp_path / "run", "Xqc", SEEN, HAND, conf), SEEN, HAND)
    export_policy(tmp_path / "run", tmp_path / "policy.pt2")
    program = torch.export.load(tmp_path / "policy.pt2")
    action, _ = program.module()(steps[0][1], program.example_inputs[0][1])
    torch.testing.assert_close(action, steps[0][2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_encodes_each_frame_once_stores_it_raw_and_resumes_only_with_that_encoder(runs, device):
    log = runs.folder / "frames"

    def train(steps, *lines):
        return runs.train(
            "import training.cameras.eyes",
            "create_environment.env_name = 'TwoCameras-v0'",
            "create_environment.env_kwargs = {}",
            "TrainerConfig.algorithm_ctor = @XqcAlgorithm",
            "TrainerConfig.frozen_encoder = @counted",
            f"counted.log = {os.fspath(log)!r}",
            *lines,
            num_env_steps=steps,
            device=device,
        )

    first = train(50).finish()
    assert first.summary["updates"] > 0 and "not compiled" not in first.output
    assert log.stat().st_size == 2 * 55
    assert not [key for key in newest_checkpoint(runs.root_dir)["agent"] if key.endswith("gain")]
    assert "another TrainerConfig.frozen_encoder" in train(60, "counted.gain = 2.0").finish(2).output
    assert train(60).finish().summary["replay_steps"] == 60
    assert log.stat().st_size == 2 * (55 + 5 + 11)  # the resume encodes only the stored episodes' ends
    rows = stored_rows(runs.root_dir)
    assert rows["observation/front"].shape == (66, 16, 24, 3) and rows["observation/front"].std() > 50
