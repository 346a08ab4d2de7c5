"""A network that never learns turns each camera's frame into features, before any other transformer."""

import copy
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.imports import require_extra
from alf_async.core.nest import Nest, Path, map_with_path, path_name, pick
from alf_async.core.spaces import Features, Space, black_and_white, has_channels_last, is_image
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.core.validation import Few, Width
from alf_async.transformers.transformer import map_space, select_leaves
from alf_async.unroll.policy.policy import Policy, PolicyWrapper

SETTING = "TrainerConfig.frozen_encoder"
OWN_INFO = "own"  # where an EncodedPolicy records what its inner policy does


class ImageNetwork(NamedTuple):
    """The module expects RGB from 0 to 1, less `mean` and divided by `std`."""

    module: nn.Module
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    size: tuple[int, int] | None = None  # if it takes no other


def require_timm() -> None:
    require_extra("vision", "timm")


def load_pretrained(name: str, keeps_positions: bool) -> ImageNetwork:
    """Leaves out the classifier, and with `keeps_positions` also the pooling before it."""
    require_timm()
    folder = from_start(name)
    if not name or (name.startswith(("/", ".", "~")) and not folder.is_dir()):
        raise ConfError(f"{SETTING}: there is no folder {name and folder!s}.", setting=SETTING)
    source = f"local-dir:{folder}" if folder.is_dir() else f"hf-hub:{name}" if "/" in name else name
    disabled = logging.root.manager.disable
    try:
        logging.disable(max(disabled, logging.INFO))  # the hub's client tells of each request
        import timm

        module: Any = timm.create_model(source, pretrained=True, num_classes=0)
        if keeps_positions:
            module.reset_classifier(0, "")
    except Exception as error:  # the hub, timm and safetensors raise all kinds
        place = "" if folder.is_dir() else f", and {folder} is no folder"
        raise ConfError(
            f"{SETTING}: timm cannot load {name!r} ({type(error).__name__}: {error!s:.300}){place}.\n"
            "Give one of timm's models on the Hugging Face hub, such as 'timm/resnet18.a1_in1k', or a folder "
            "with its config.json and weights. For any other network, give a function that makes the module.",
            setting=SETTING,
        ) from None
    finally:
        logging.disable(disabled)
    facts = module.pretrained_cfg
    size = tuple(facts["input_size"][1:]) if facts.get("fixed_input_size") else None
    if getattr(module, "output_fmt", None) == "NHWC":
        module.register_forward_hook(lambda _, __, maps: maps.movedim(3, 1) if maps.ndim == 4 else maps)
    return ImageNetwork(module, tuple(facts["mean"]), tuple(facts["std"]), size)


@configurable
class FrozenEncoder(nn.Module):
    """The network is not a submodule, so no state_dict, optimizer or `train()` ever reaches it.

    Args:
        fields: The entries of the observation to encode, such as `['pixels/wrist']`. The default is all
            images. The others get an encoder that learns.
        image_size: The `(height, width)` that frames are resized to. The default is their own, or the
            model's if it takes only one.
        grid: An output of `[batch, channels, height, width]` is averaged down to this many rows and
            columns. Above 1, the features tell more of where things are, and cost more.
    """

    digest: torch.Tensor  # stands for the network in a state_dict

    def __init__(
        self,
        observation_space: Space,
        source: str | Callable[..., Any],
        fields: Sequence[str] | None = None,
        image_size: tuple[Width, Width] | None = None,
        grid: Few = 1,
    ) -> None:
        super().__init__()
        self._cameras = _find_cameras(observation_space, fields)
        self._network = _load(source, grid)
        self._network.module.eval().requires_grad_(False).cpu()
        self._device, self._size, self._grid = torch.device("cpu"), image_size or self._network.size, grid
        self.paths = list(self._cameras)
        self._sizes = {path: self._feature_size(path) for path in self.paths}

        # Checkpoints and stored features go by this digest, so what goes into it must never change.
        facts = self._sizes, self._size, grid, (self._network.mean, self._network.std)
        digest = hashlib.sha256(repr(facts).encode())
        for value in filter(torch.is_tensor, self._network.module.state_dict().values()):
            digest.update(value.contiguous().flatten().view(torch.uint8).numpy().data)
        self.key = f"features_{digest.hexdigest()[:16]}"  # under which a policy records them
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))
        self.register_load_state_dict_pre_hook(_require_same_digest)

    def feature_space(self, space: Space, prefix: Path = ()) -> Space:
        """Returns `space` with features in place of frames. The env's observation lies at `prefix` in it."""
        sizes = {(*prefix, *path): size for path, size in self._sizes.items()}
        return map_space(
            lambda path, leaf: Features(-np.inf, np.inf, (sizes[path],)) if path in sizes else leaf, space
        )

    def forward(self, path: Path, frames: torch.Tensor) -> torch.Tensor:
        """Turns one camera's frames, as its space has them, into float32 [batch, size]."""
        network, (channels_last, black, white) = self._network, self._cameras[path][1:]
        if frames.device != self._device:
            self._device = frames.device
            network.module.to(frames.device)
        frames = (
            frames.unsqueeze(1) if frames.ndim == 3 else frames.movedim(3, 1) if channels_last else frames
        )
        frames = (frames.float() - black) / (white - black)
        if self._size:
            frames = nn.functional.interpolate(frames, self._size, mode="bilinear", antialias=True)
        mean, std = (frames.new_tensor(values).reshape(3, 1, 1) for values in (network.mean, network.std))
        # A grey frame becomes RGB here. With channels last in memory, each call would rearrange the weights.
        outputs = network.module(((frames - mean) / std).contiguous())
        if outputs.ndim == 4:
            outputs = nn.functional.adaptive_avg_pool2d(outputs, self._grid)
        elif self._grid > 1:
            raise ValueError("FrozenEncoder.grid needs an output of [batch, channels, height, width]")
        return outputs.reshape(len(frames), -1).float()

    def _feature_size(self, path: Path) -> int:
        shape = self._cameras[path][0]
        try:
            with torch.no_grad():
                return self(path, torch.zeros(1, *shape)).shape[1]
        except Exception as error:
            raise ConfError(
                f"{SETTING} fails on {path_name('observation', path)}, of shape {shape}: "
                f"{type(error).__name__}: {error!s:.300}\nIt must take RGB of [batch, 3, height, width] and "
                "return one tensor. FrozenEncoder.image_size resizes the frames.",
                setting=SETTING,
            ) from None


def _find_cameras(space: Space, fields: Sequence[str] | None) -> dict[Path, tuple[Any, bool, float, float]]:
    """Gives each camera's shape, whether its channels are last, and its values of black and white."""
    cameras = {}
    for path, leaf in select_leaves(space, fields, "FrozenEncoder").items():
        if isinstance(leaf, spaces.Box) and is_image(leaf):
            shape, channels_last = leaf.shape, has_channels_last(leaf)
            if len(shape) > 2 and (len(shape) > 3 or shape[2 if channels_last else 0] not in (1, 3)):
                raise ConfError(
                    f"{SETTING} takes single frames in grey or RGB, but {path_name('observation', path)} has "
                    f"shape {shape}. Stack frames with FrameStacker, not in the env, or choose other images "
                    "with FrozenEncoder.fields.",
                    setting=SETTING,
                )
            cameras[path] = shape, channels_last, *black_and_white(leaf)
    for field in fields or ():
        if not cameras.keys() & select_leaves(space, [field], "FrozenEncoder").keys():
            raise ConfError(f"FrozenEncoder.fields names {field!r}, which holds no image.", setting=SETTING)
    if not cameras:
        raise ConfError(f"{SETTING} has no image to encode in {space!s:.300}. Unset it.", setting=SETTING)
    return cameras


def _load(source: str | Callable[..., Any], grid: int) -> ImageNetwork:
    # Each process makes its own, and any weights that are left at random must agree between them.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if isinstance(source, str):
            return load_pretrained(source, keeps_positions=grid > 1)
        module = copy.deepcopy(source) if isinstance(source, nn.Module) else source()
    if not isinstance(module, nn.Module):
        raise ConfError(f"{SETTING} made {module!r:.100}. It must make a torch.nn.Module.", setting=SETTING)
    return ImageNetwork(module)


def _require_same_digest(encoder: FrozenEncoder, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not state.get(f"{prefix}digest", encoder.digest).cpu().equal(encoder.digest.cpu()):
        raise ConfError(
            f"The checkpoint's networks learned from the features of another {SETTING}: its weights, or the "
            "settings of FrozenEncoder, differ. Use the one that the run had, or train anew with the run's "
            "folder as prior_data.",
            setting=SETTING,
        )


class EncodedPolicy(PolicyWrapper):
    """Records the features with each action, so that the learner need not compute them again."""

    def __init__(self, frozen_encoder: FrozenEncoder, inner: Policy, prefix: Path) -> None:
        super().__init__(inner)
        self.frozen_encoder, self._prefix, self.traceable = frozen_encoder, prefix, False

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        encoder, own = self.frozen_encoder, pick(time_step.observation, self._prefix)
        features = {(*self._prefix, *path): encoder(path, pick(own, path)) for path in encoder.paths}
        observation = map_with_path(features.get, time_step.observation)
        step = super().step(method, time_step._replace(observation=observation), state)
        return step._replace(info={OWN_INFO: step.info, encoder.key: tuple(features.values())})
