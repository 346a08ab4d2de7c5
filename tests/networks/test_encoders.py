import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.core import map_nest

from alf_async import ConfError
from alf_async.networks import ImageEncoder, make_encoder


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def sample(space, count=5):
    space.seed(0)
    batch = concatenate(space, [space.sample() for _ in range(count)], create_empty_array(space, count))
    return map_nest(torch.tensor, batch)


VECTOR = spaces.Box(-1, 1, (3,))
FLAT_SPACES = [
    VECTOR,
    spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 1, (4,), np.bool_),
    spaces.Box(-np.inf, np.inf, (2,), np.int64),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[5, -1], [0, 7]]),
    spaces.MultiBinary([2, 3]),
    spaces.Tuple([spaces.Discrete(4), spaces.Dict(z=VECTOR, a=spaces.Tuple([spaces.MultiBinary(2)]))]),
    spaces.Dict({1: VECTOR, 0: spaces.Discrete(2), 2: spaces.Box(0, 1, (0,))}),
]


@pytest.mark.parametrize("space", FLAT_SPACES, ids=str)
def test_spaces_without_images_encode_as_gymnasium_flattens_them(space):
    encoder = make_encoder(space)
    batch = sample(space)
    rows = [map_nest(lambda leaf, i=i: leaf[i].numpy(), batch) for i in range(5)]
    expected = np.stack([spaces.flatten(space, row) for row in rows])
    torch.testing.assert_close(encoder(batch), torch.tensor(expected, dtype=torch.float32))
    assert encoder.output_size == expected.shape[1]
    assert not encoder.state_dict()


def test_a_float_vector_passes_through_untouched():
    batch = sample(VECTOR)
    assert make_encoder(VECTOR)(batch) is batch


@pytest.mark.parametrize("space", [pixels(128), pixels(2, 2, 3)], ids=str)
def test_bytes_that_are_no_image_are_scaled(space):
    batch = sample(space)
    torch.testing.assert_close(make_encoder(space)(batch), batch.flatten(1) / 255)


@pytest.mark.parametrize(
    ("space", "channels"),
    [
        (pixels(84, 84), 1),
        (pixels(4, 84, 84), 4),
        (pixels(210, 160, 3), 3),
        (pixels(3, 120, 160), 3),
        (pixels(224, 224, 12), 12),
        (pixels(8, 8, 12), 12),
        (pixels(12, 8, 8), 12),
        (pixels(4, 48, 64, 3), 12),
        (pixels(4, 3, 48, 64), 12),
        (spaces.Box(0, 1, (10, 10, 4), np.bool_), 4),
        (spaces.Box(0, np.inf, (48, 64), np.float64), 1),
        (spaces.Box(0, 65535, (48, 64, 1), np.uint16), 1),
    ],
    ids=str,
)
def test_finds_the_channels_of_an_image(space, channels):
    encoder = make_encoder(space)
    assert encoder.layers[0].in_channels == channels
    assert encoder(sample(space, 2)).shape == (2, encoder.output_size)
    assert sum(parameter.numel() for parameter in encoder.parameters()) < 2_000_000


def test_both_channel_orders_give_the_same_encoding():
    first, last = ImageEncoder(pixels(2, 3, 9, 11)), ImageEncoder(pixels(2, 9, 11, 3))
    last.load_state_dict(first.state_dict())
    batch = sample(pixels(2, 3, 9, 11))
    torch.testing.assert_close(first(batch), last(batch.permute(0, 1, 3, 4, 2)))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 130), st.integers(1, 130))
def test_every_pixel_of_any_size_of_image_is_seen(height, width):
    encoder = ImageEncoder(spaces.Box(0, 1, (height, width)), output_size=2)
    for parameter in encoder.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    image = torch.ones(1, height, width, requires_grad=True)
    encoder(image).sum().backward()
    assert (image.grad > 0).all()


def test_the_image_encoder_can_be_replaced_inside_a_nest():
    space = spaces.Dict(camera=pixels(16, 16, 3), joints=VECTOR)
    encoder = make_encoder(space, lambda leaf: ImageEncoder(leaf, output_size=7, conv_layers=[(4, 5, 3)]))
    batch = sample(space)
    assert encoder.output_size == 10
    torch.testing.assert_close(encoder(batch)[:, 7:], batch["joints"])


@pytest.mark.parametrize(
    ("ctor", "space", "named"),
    [
        (make_encoder, spaces.Dict(order=spaces.Text(5)), "observation/order"),
        (make_encoder, spaces.Dict(), "no values"),
        (ImageEncoder, VECTOR, "2 to 4 axes"),
    ],
)
def test_refuses_a_space_it_cannot_encode(ctor, space, named):
    with pytest.raises(ConfError, match=named):
        ctor(space)
