import numpy as np
import pytest
from films import decode

from alf_async.training.recording.episodes import VIDEO_KINDS

pytestmark = pytest.mark.parametrize("suffix", VIDEO_KINDS)


def write(path, frames, times):
    video = VIDEO_KINDS[path.suffix](path, 25)
    for frame, seconds in zip(frames, times, strict=True):
        video.add(frame, seconds)
    return video


def moving_bar(count, shape):
    frames = np.full((count, *shape), 200, np.uint8)
    for index, frame in enumerate(frames):
        frame[:, index % shape[1]] = 30
    return frames


@pytest.mark.parametrize("shape", [(32, 48, 3), (33, 47, 3), (21, 31, 1), (1, 1, 3)])
def test_frames_come_back_at_their_own_times(tmp_path, suffix, shape):
    path, frames, times = tmp_path / f"a{suffix}", moving_bar(6, shape), [0, 0.04, 0.09, 0.7, 0.74, 3.5]
    write(path, frames, times).close()
    decoded_times, decoded = decode(path)
    assert decoded_times == pytest.approx(times, abs=0.001)
    error = np.abs(decoded[:, : shape[0], : shape[1]].astype(int) - frames)
    assert error.max() == 0 if suffix == ".gif" else error.mean() < 2


def test_a_video_that_was_never_closed_plays(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    video = write(path, moving_bar(50, (32, 48, 3)), np.arange(50) / 25)
    assert len(decode(path)[1]) >= 50 - 13  # all but half a second
    video.close()


def test_a_drawing_with_smooth_edges_keeps_its_background(tmp_path, suffix):
    drawing = np.full((1, 64, 64, 3), 255, np.uint8)
    drawing[0, :6] = np.random.default_rng(0).integers(200, 256, (6, 64, 3))
    write(path := tmp_path / f"a{suffix}", drawing, [0]).close()
    assert decode(path)[1][0, 32:].min() >= (255 if suffix == ".gif" else 252)


def test_many_colours_a_new_size_and_a_burst_of_frames(tmp_path, suffix):
    ramp = np.arange(0, 256, 4, dtype=np.uint8)
    colourful = np.stack(np.broadcast_arrays(ramp, ramp[:, None], np.uint8(90)), axis=2)
    frames = [colourful, colourful[::-1], colourful[::-1], np.ascontiguousarray(colourful[::2, ::2])]
    write(path := tmp_path / f"a{suffix}", frames, [0, 0.1, 0.1, 0.2]).close()
    times, decoded = decode(path)
    assert times[-1] == pytest.approx(0.2)
    for index, expected in [(0, colourful), (1, colourful[::-1]), (-1, colourful)]:
        assert np.abs(decoded[index].astype(int) - expected).mean() < 8
