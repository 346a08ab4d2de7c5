"""LeRobot datasets as recorders, converters and downloads leave them."""

import io
import json

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from gymnasium import spaces
from internal.core import Layout
from PIL import Image
from runs.datasets.test_lerobot import rows_in, steps_in
from training.learners.test_learners import OffPolicySpy, build

from alf_async import ConfError

JOINTS = spaces.Box(-np.pi, np.pi, (2,))
ARM = Layout(JOINTS, JOINTS)
CAMERA, FPS = "observation.images.top", 50
FILMED = Layout(spaces.Box(0, 255, (32, 40, 3), np.uint8), JOINTS)
METRES = np.linspace(0.5, 1.5, 4)


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_colour = frames[0].ndim == 3
    with av.open(str(path), "w") as container:
        options = {"g": "2"} if is_colour else {"x265-params": "lossless=1:log-level=none"}
        stream = container.add_stream("libx264" if is_colour else "libx265", FPS, options)
        stream.height, stream.width, stream.pix_fmt = 32, 40, "yuv420p" if is_colour else "gray12le"
        for frame in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24" if is_colour else "gray12le"))
            )
        container.mux(stream.encode(None))


def dataset(folder, lengths, columns=(), facts=(), video=None, files=None, listed=()):
    """`facts` add to the features, `files` has each episode's data file, and `listed` is in the listing."""
    episode, starts = np.repeat(np.arange(len(lengths)), lengths), np.cumsum([0, *lengths])
    frame, files = np.arange(len(episode)) - starts[episode], np.array(files or [0] * len(lengths))
    table = {"observation.state": np.c_[episode, frame] / 10, "action": np.zeros((len(frame), 2))}
    table |= {"next.reward": 0.0 * frame, "next.done": frame == np.array(lengths)[episode] - 1}
    table |= {"timestamp": frame / FPS, "frame_index": frame, "episode_index": episode}
    table = {
        name: np.asarray(values) for name, values in (table | dict(columns)).items() if values is not None
    }
    features = {
        name: {"dtype": str(each.dtype), "shape": each.shape[1:] or [1]} for name, each in table.items()
    }
    listing = {"episode_index": range(len(lengths)), "length": lengths}
    listing |= {"data/chunk_index": 0 * files, "data/file_index": files}
    if video is not None:
        features[CAMERA] = {"dtype": "video", "shape": np.atleast_3d(video[0]).shape}
        write_video(folder / f"videos/{CAMERA}/0/0.mp4", video)
        places = {"chunk_index": 0 * files, "file_index": 0 * files}
        places |= {"from_timestamp": starts[:-1] / FPS, "to_timestamp": starts[1:] / FPS}
        listing |= {f"videos/{CAMERA}/{name}": values for name, values in places.items()}
    rows = pyarrow.table({name: values.tolist() for name, values in table.items()})
    for file in set(files):
        write_table(folder / f"data/0/{file}.parquet", rows.filter(files[episode] == file))
    write_table(folder / "meta/episodes/0/0.parquet", pyarrow.table(listing | dict(listed)))
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": len(lengths)}
    info["features"] = {name: each | dict(facts).get(name, {}) for name, each in features.items()}
    info["data_path"] = "data/{chunk_index}/{file_index}.parquet"
    info["video_path"] = "videos/{video_key}/{chunk_index}/{file_index}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def depth_dataset(folder, use_log=True, **info):
    warp = (lambda metres: np.log(metres + 2)) if use_log else np.asarray
    codes = np.rint(4095 * (warp(METRES) - warp(0.1)) / (warp(4.0) - warp(0.1)))
    scale = {"video.depth_min": 0.1, "video.depth_max": 4.0, "video.shift": 2, "video.use_log": use_log}
    facts = {CAMERA: {"info": {"is_depth_map": True, "video.pix_fmt": "gray12le"} | scale | info}}
    return dataset(folder, [4], facts=facts, video=[np.full((32, 40), code, np.uint16) for code in codes])


@pytest.mark.parametrize(
    ("box", "per_metre", "info"),
    [
        (spaces.Box(0, 65535, (32, 40, 1), np.uint16), 1000, {}),
        (spaces.Box(0, 5000, (1, 32, 40)), 1000, {"use_log": False}),
        (spaces.Box(0, 10, (32, 40)), 1, {"depth_unit": "mm"}),
        (spaces.Box(0, np.inf, (32, 40, 1)), 1, {"is_depth_map": None, "video.is_depth_map": True}),
    ],
)
def test_a_depth_video_gives_distances_in_the_envs_unit(tmp_path, box, per_metre, info):
    depth = rows_in(depth_dataset(tmp_path, **info), Layout(box, JOINTS))["observation"].reshape(4, -1)
    np.testing.assert_allclose(depth / per_metre, np.broadcast_to(METRES[:, None], depth.shape), atol=1e-3)


@pytest.mark.parametrize(
    ("box", "info"),
    [
        (spaces.Box(0, 255, (32, 40, 1), np.uint8), {}),
        (spaces.Box(0, 1, (32, 40, 1)), {}),
        (spaces.Box(0, np.inf, (32, 40, 1)), {"depth_unit": "mm"}),
        (spaces.Box(0, 10, (32, 40, 1)), {"is_depth_map": False}),
    ],
)
def test_depth_whose_unit_would_be_a_guess_is_refused(tmp_path, box, info):
    with pytest.raises(ConfError, match="the depth video"):
        rows_in(depth_dataset(tmp_path, **info), Layout(box, JOINTS))


def test_a_function_gets_a_depth_video_in_metres(tmp_path):
    features = {"observation": lambda frame: frame[CAMERA] / 2}
    rows = rows_in(depth_dataset(tmp_path), Layout(spaces.Box(0, 1, (1, 32, 40)), JOINTS), features)
    np.testing.assert_allclose(rows["observation"][:, 0, 5, 5], METRES / 2, atol=1e-3)


def test_depth_images_in_millimetres_reach_an_env_in_metres(tmp_path):
    Image.fromarray(np.full((32, 40), 1500, np.uint16)).save(file := io.BytesIO(), "TIFF")
    facts = {CAMERA: {"dtype": "image", "shape": [32, 40, 1], "info": {"is_depth_map": True}}}
    folder = dataset(tmp_path, [2], {CAMERA: [{"bytes": file.getvalue()}] * 2}, facts)
    np.testing.assert_allclose(
        rows_in(folder, Layout(spaces.Box(0, 10, (32, 40)), JOINTS))["observation"], 1.5
    )


def test_states_in_degrees_are_refused_until_they_are_converted(tmp_path):
    folder = str(dataset(tmp_path, [9], {"observation.state": np.tile([0, 90.0], (9, 1))}))
    with pytest.raises(
        ConfError, match=r"100% of the values of observation\[1\], such as 90.*prior_data_features"
    ):
        build(OffPolicySpy, layout=ARM, prior_data=folder)
    features = {"observation": lambda frame: np.radians(frame["observation.state"])}
    agent, learner = build(OffPolicySpy, layout=ARM, prior_data=folder, prior_data_features=features)
    next(learner.train(1))
    np.testing.assert_allclose(agent.algorithm.seen[0].observation[:, 1], np.pi / 2)


def two_orders(folder, spelt=list):
    """In both, the left joint is at 0.5 and the right one at -0.5."""
    return [
        str(
            dataset(
                folder / str(step),
                [5],
                {"action": np.tile([0.5, -0.5][::step], (5, 1))},
                {"action": {"names": spelt(["left", "right"][::step])}},
            )
        )
        for step in (1, -1)
    ]


@pytest.mark.parametrize(
    "spelt",
    [
        list,
        lambda names: {"motors": names},
        lambda names: {name: names.index(name) for name in sorted(names)},
    ],
)
@pytest.mark.parametrize("features", [{}, {"action": lambda frame: frame["action"]}])
def test_datasets_in_different_orders_are_read_by_name_once_the_envs_is_known(tmp_path, spelt, features):
    settings = {"layout": ARM, "prior_data": two_orders(tmp_path, spelt)}
    with pytest.raises(ConfError, match=r"different orders(.|\n)*\{'names/action': \['left', 'right'\]\}"):
        build(OffPolicySpy, prior_data_features=features, **settings)
    features = features | {"names/action": ["right", "left"]}
    agent, learner = build(OffPolicySpy, prior_data_features=features, **settings)
    next(learner.train(1))
    assert agent.algorithm.seen[0].action.unique(dim=0).tolist() == [[-0.5, 0.5]]


def test_an_env_whose_keys_are_the_names_needs_no_order(tmp_path):
    motors = spaces.Dict({name: spaces.Box(-1, 1, (1,)) for name in ("left", "right")})
    agent, learner = build(OffPolicySpy, layout=Layout(JOINTS, motors), prior_data=two_orders(tmp_path))
    next(learner.train(1))
    action = agent.algorithm.seen[0].action
    assert (action["left"].unique().item(), action["right"].unique().item()) == (0.5, -0.5)


@pytest.mark.parametrize(
    "features", [{"names/action": ["lift"]}, {"names/action": "left"}, {"action": ["left"]}]
)
def test_wrong_names_are_refused(tmp_path, features):
    two_orders(tmp_path)
    with pytest.raises(ConfError, match=r"Give a (list of the names.*'left', 'right'|feature)"):
        rows_in(tmp_path / "1", ARM, features)


def greys(count):
    return [np.full((32, 40, 3), 20 * index, np.uint8) for index in range(count)]


def pictures_in(folder):
    return (rows_in(folder, FILMED)["observation"].mean((1, 2, 3)) / 20).round().tolist()


def test_each_row_gets_its_own_picture_however_late_it_was(tmp_path):
    times = np.array([0, 1, 7, 8, 3, 4, 5, 6]) / FPS
    assert pictures_in(dataset(tmp_path, [4, 4], {"timestamp": times}, video=greys(8))) == [*range(8)]


def test_a_video_with_more_pictures_than_rows_is_read_by_time_and_only_within_the_episode(tmp_path):
    spans = {
        f"videos/{CAMERA}/from_timestamp": [0, 4 / FPS],
        f"videos/{CAMERA}/to_timestamp": [4 / FPS, 8 / FPS],
    }
    good, bad = (
        dataset(
            tmp_path / str(late), [2, 2], {"timestamp": [0, late / FPS] * 2}, video=greys(8), listed=spans
        )
        for late in (3, 4)
    )
    assert pictures_in(good) == [0, 3, 4, 7]
    with pytest.raises(ConfError, match=r"no frame for the timestamp 0\.080 s"):
        pictures_in(bad)


DENSE = [0.3, 0.1, 0.2] + [0.1, 0.4, 0.2, 0.3] * 2


@pytest.mark.parametrize(
    ("columns", "features", "terminal", "steps", "told"),
    [
        ({"next.reward": DENSE}, None, [0], 9, "taken for a time limit"),
        ({"next.reward": np.isin(range(11), [2, 6]) * 1.0}, None, [0, 1], 10, "taken for a termination"),
        (
            {"next.reward": DENSE, "next.success": np.arange(11) == 10},
            None,
            [0, 2],
            10,
            "In 1 of the episodes",
        ),
        ({"next.truncated": np.arange(11) == 2}, None, [1, 2], 10, None),
        ({}, {"terminated": "next.done"}, [0, 1, 2], 11, None),
        (
            {"next.reward": (np.arange(11) == 6) - 1.0, "next.done": None},
            None,
            [1],
            9,
            "reward unlike the others",
        ),
    ],
)
def test_a_time_limit_is_no_termination_and_a_last_reward_is_kept(
    tmp_path, caplog, columns, features, terminal, steps, told
):
    found = steps_in(dataset(tmp_path, [3, 4, 4], columns), ARM, features)
    assert (found.observation[found.terminated, 0] * 10).round().tolist() == terminal
    assert len(found.reward) == steps
    assert told in caplog.text if told else not caplog.text


def episodes_in(folder):
    return (rows_in(folder, ARM)["observation"][:, 0] * 10).round().tolist()


def test_stale_file_indices_are_ignored(tmp_path):
    folder = dataset(tmp_path, [2, 2, 2], files=[0, 1, 2], listed={"data/file_index": [0, 0, 7]})
    assert episodes_in(folder) == [0, 0, 1, 1, 2, 2]


def test_a_download_of_some_episodes_gives_those_and_says_so(tmp_path, caplog):
    videos = {f"videos/{CAMERA}/file_index": [0, 0, 1]}
    folder = dataset(tmp_path, [2, 2, 2], video=greys(6), files=[0, 1, 1], listed=videos)
    (folder / "data/0/0.parquet").unlink()
    assert episodes_in(folder) == [1, 1, 2, 2] and "only 2 of its 3 episodes" in caplog.text
    assert pictures_in(folder) == [2, 3] and "only 1 of its 3 episodes" in caplog.text


@pytest.mark.parametrize(("angle", "is_told"), [(1.5, True), (85.0, False)])
def test_small_angles_for_an_env_in_degrees_are_told(tmp_path, caplog, angle, is_told):
    folder = str(dataset(tmp_path, [9], {"observation.state": np.tile([0, angle], (9, 1))}))
    build(OffPolicySpy, layout=Layout(spaces.Box(-180, 180, (2,)), JOINTS), prior_data=folder)
    assert ("observation stays within 1.5 of 0" in caplog.text) == ("in radians" in caplog.text) == is_told


def test_time_stamps_that_contradict_the_fps_give_the_rate(tmp_path, caplog):
    folder = dataset(tmp_path, [9], {"timestamp": np.arange(9) / 20})
    with pytest.raises(ConfError, match="recorded at 20 Hz by its time stamps, although its fps is 50"):
        rows_in(folder, ARM, unroll_step_interval=1 / FPS)
    assert len(rows_in(folder, ARM, unroll_step_interval=1 / 20)) == 9
    assert "although its fps is 50" in caplog.text
