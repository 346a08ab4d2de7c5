"""Fills an agent from another run's checkpoint, as TrainerConfig.init_from asks."""

import logging
import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.nest import Path, leaves_with_paths, path_name
from alf_async.core.spaces import space_nest
from alf_async.networks.encoders import NestEncoder
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trust import NO_TRUST, Trust, UntrustedError
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.own_parts import missing_parts
from alf_async.training.agent.saved_policy import build_beside
from alf_async.transformers.chain import TransformerChain
from alf_async.unroll.policy.upgrading import upgraded

_SETTING = "TrainerConfig.init_from"
# These are never taken: they count steps and updates, or are the base's returns on another plant.
_OF_THE_RUN = re.compile(
    r"\.(iteration|env_steps|opening\.(began_at|setbacks)|updates\._extra_state|opened_at|changed_at|base_\w+s)$"
)
# A policy that is partly new does not take these, so that it starts as gently as a new one.
_EARNED = ("policy.reach", "policy.calm", "choices.settled", "residual.share", "residual.ceiling")
_FIRST_LAYER = re.compile(r"(\.0\.weight|\.weight_ih\w*)$")
_FEATURE_STATISTIC = re.compile(r"\.renorm\.(mean|variance)$")  # it has an element for each feature
_POOL = "pool."
_SHOWN = 12

_logger = logging.getLogger("alf_async")


class _Part(NamedTuple):
    """The features that one entry of the observation gives."""

    start: int
    size: int


class Transfer:
    """What a new run takes from another. That run is read before the env opens, and never written to."""

    def __init__(self, name: str, trust: Trust = NO_TRUST) -> None:
        self._name, self.run = name, SavedRun.named(name, trust, _SETTING)
        self.limits, self.plant = self.run.limits, self.run.plant
        self._agent: Agent | None = None  # only its form is used
        self._distrust: UntrustedError | None = None
        try:
            self._agent = build_beside(self.run.policy_conf, self.plant, self.limits)
        except UntrustedError as error:
            self._distrust = error
        except ConfError as error:
            _logger.warning(
                "The conf of %s cannot be loaded, so its tensors are matched by name and shape alone. %s",
                *(name, error),
            )

    def fill(self, agent: Agent, plant: PlantDescription) -> bool:
        """Takes what fits, and lists what does not. Returns whether the policy came whole."""
        if self.run.corrects_a_base != bool(agent.residual):
            raise _refusal(
                f"{self._name} learned whole actions, and this conf a correction. Name it as base_policy, or "
                "unset that."
                if agent.residual
                else f"{self._name} learned a correction. Set the base_policy that it had."
            )
        self._require_its_own_parts(agent)
        form = self._agent or agent
        stored, own = upgraded(self.run.weights, form), agent.state_dict()
        offered = {name: stored[key] for key, name in _lasting_names(form, stored).items()}
        inputs = _InputMap(_parts(form), _parts(agent), _reshaped(self.plant.entries, plant.entries))
        taken, misfits = {}, {}
        for key, name in _lasting_names(agent, own).items():
            if (value := inputs.fit(name, offered.get(name), own[key])) is not None:
                taken[key] = value
            elif name in offered:
                misfits[key] = f"{_shape(offered[name])} there, {_shape(own[key])} here"
            else:
                misfits[key] = "new here"
            offered.pop(name, None)
        if self._distrust and (misfits or offered or self.plant.misfits(plant)):
            # Without its form, nothing tells which of its weights belong to which entry or transformer.
            raise _refusal(f"its networks or spaces are not this conf's. {self._distrust}")
        if not any(taken[key].dim() > 1 for key, _ in agent.named_parameters() if key in taken):
            raise _refusal(
                f"no network of {self._name} fits this conf's. Use its algorithm and its hidden sizes.\n"
                + _listing(misfits)
            )
        # Opponents come as a whole pool or not at all.
        if any(key.startswith(_POOL) for key in [*misfits, *offered]):
            taken = {key: value for key, value in taken.items() if not key.startswith(_POOL)}
            misfits, offered = (
                {k: v for k, v in each.items() if not k.startswith(_POOL)} for each in (misfits, offered)
            )
        acting = {id(weight) for member in agent.members.values() for weight in member.policy.parameters()}
        is_whole = not any(key in misfits for key, each in agent.named_parameters() if id(each) in acting)
        is_whole &= not any(map(_FEATURE_STATISTIC.search, misfits))
        if is_whole and not agent.agents:
            self._require_the_same_motors(plant)
        taken = {key: value for key, value in taken.items() if is_whole or not key.endswith(_EARNED)}
        agent.load_state_dict(own | taken)
        self._tell(plant, inputs, len(taken), misfits | dict.fromkeys(offered, "only there"))
        if not is_whole:
            _logger.warning("Part of the policy is new, so the run warms up as one from scratch does.")
        return is_whole

    def _require_its_own_parts(self, agent: Agent) -> None:
        """Whoever trusts the run knows its parts, and may mean to leave one out, such as simulated noise."""
        if not (missing := missing_parts(self.run, agent)):
            return
        fault = (
            f"{self._name} was trained with parts of its own that this conf lacks: "
            f"{', '.join(missing):.300}. Its policy may act very differently without them."
        )
        if self._agent:
            _logger.warning("%s", fault)
        else:
            instead = (
                f" To go without them, its conf has to be read. {self._distrust}" if self._distrust else ""
            )
            raise _refusal(f"{fault} Give this conf the same parts.{instead}")

    def _require_the_same_motors(self, plant: PlantDescription) -> None:
        """The policy's outputs have no names, so one entry would get what was learned for another."""
        old, new = (
            {path_name("action", path): leaf.shape for path, leaf in leaves_with_paths(space_nest(space))}
            for space in (self.plant.action_space, plant.action_space)
        )
        if list(old.items()) != list(new.items()) and min(len(old), len(new)) > 1:
            raise _refusal(
                f"the actions of {self._name} are {old!r:.300}, and the env's are {new!r:.300}. Entries are "
                "matched by name, so give the env's the same names and shapes, with a wrapper if need be."
            )

    def _tell(self, plant: PlantDescription, inputs: "_InputMap", taken: int, left: dict[str, str]) -> None:
        _logger.info("Starting from %s, of which %d tensors fit.", self._name, taken)
        if self._distrust:
            _logger.info("Its conf was not run, so its parts are taken to be the same as this conf's.")
        if lines := self.plant.misfits(plant, "the source"):
            _logger.warning(
                "The spaces differ, so the policy may not act as it did:\n  %s", "\n  ".join(lines)
            )
        self.plant.tell_of_changes(plant, self._name)
        if inputs.added:
            _logger.info("The networks begin with weights of 0 for: %s.", ", ".join(inputs.added))
        if inputs.lost:
            _logger.warning("The policy must do without all or part of: %s.", ", ".join(inputs.lost))
        if left:
            _logger.info("These are not taken:\n%s", _listing(left))


class _InputMap:
    """Moves the weights on each entry of the observation to where that entry's features now are."""

    def __init__(self, old: dict[str, _Part], new: dict[str, _Part], reshaped: set[str]) -> None:
        self._old_size, self._new_size = (sum(part.size for part in each.values()) for each in (old, new))
        self._is_needed, self._reshaped = old != new or bool(reshaped), reshaped
        kept = {name: min(old[name].size, new[name].size) for name in old.keys() & new.keys() - reshaped}
        # Stacked frames and actions are oldest first, so it is their ends that correspond.
        self._moves = [(sum(old[name]) - size, sum(new[name]) - size, size) for name, size in kept.items()]
        self.added, self.lost = (
            [name or "the observation" for name, part in each.items() if kept.get(name, 0) < part.size]
            for each in (new, old)
        )

    def fit(self, name: str, given: Any, own: Any) -> Any:
        """Returns `given` in the shape of `own`, or None if it does not fit."""
        if not (torch.is_tensor(given) and torch.is_tensor(own)):
            return None
        if self._is_needed and self._reads_features(name, given, own):
            fitted = torch.zeros_like(own, device="cpu")
            for old, new, size in self._moves:
                fitted[:, new : new + size] = given[:, old : old + size]
            fitted[:, self._new_size :] = given[:, self._old_size :]  # a critic's weights on the action
            return fitted
        if self._is_needed and _FEATURE_STATISTIC.search(name):
            fitted = own.to("cpu", copy=True)
            for old, new, size in self._moves:
                fitted[new : new + size] = given[old : old + size]
            return fitted
        if statistic := re.search(r"\.moments(?:\[(.*)\])?\.(count|mean|variance|low|high)$", name):
            if (statistic[1] or "") in self._reshaped and "reward" not in name.lower():
                return None
            if self._is_needed and given.dim() == own.dim() == 1:  # of a longer or shorter stack
                return given.repeat(len(own) // len(given) + 1)[-len(own) :]
        return given if given.shape == own.shape else None

    def _reads_features(self, name: str, given: torch.Tensor, own: torch.Tensor) -> bool:
        if given.dim() not in (2, 3) or "encoder" in name:
            return False
        others_agree = (given.shape[0], *given.shape[2:]) == (own.shape[0], *own.shape[2:])
        is_first = given.shape != own.shape or bool(_FIRST_LAYER.search(name))
        return (
            is_first
            and others_agree
            and given.shape[1] - self._old_size == own.shape[1] - self._new_size >= 0
        )


def _entry(path: Path) -> str:
    """Names an entry the same before and after ActionHistory has moved it. A bare observation is ''."""
    return re.sub(r"^(observation(/|$))+", "", "/".join(map(str, path)))


def _parts(agent: Agent) -> dict[str, _Part]:
    encoder = next((each for each in agent.algorithm.modules() if hasattr(each, "output_size")), None)
    nest = next((each for each in agent.algorithm.modules() if isinstance(each, NestEncoder)), None)
    if nest is None or nest.output_size != getattr(encoder, "output_size", None):
        return {"": _Part(0, int(getattr(encoder, "output_size", 0)))}
    sizes = [part.output_size for part in nest.parts]
    return {_entry(path): _Part(sum(sizes[:at]), sizes[at]) for at, path in enumerate(nest.paths)}  # type: ignore[arg-type]


def _reshaped(old: dict[str, str], new: dict[str, str]) -> set[str]:
    """Returns the entries of the observation whose elements cannot be told to correspond."""
    shapes = [{key: re.findall(r"shape \(.*?\)", text) for key, text in each.items()} for each in (old, new)]
    common = [key for key in old.keys() & new.keys() if key.startswith("observation")]
    return {_entry((key,)) for key in common if shapes[0][key] != shapes[1][key]}


def _lasting_names(agent: Agent, state: dict[str, Any]) -> dict[str, str]:
    """Gives each key a name that says what the part is for instead of its place in a list."""
    renamed: dict[str, str] = {}  # by the name of a module
    for prefix, module in agent.named_modules(remove_duplicate=False):
        if isinstance(module, TransformerChain):
            seen: Counter[type] = Counter()
            for index, stage in enumerate(module):
                seen[type(stage)] += 1
                renamed[f"{prefix}.stages.{index}"] = f".{type(stage).__name__}#{seen[type(stage)]}"
        elif isinstance(module, NestEncoder):
            renamed |= _by_entry(f"{prefix}.parts", module.paths)
            renamed[f"{prefix}.parts"] = ""
        elif isinstance(getattr(module, "moments", None), nn.ModuleList):
            renamed |= _by_entry(f"{prefix}.moments", getattr(module, "moments_by_path", ()))

    def lasting(key: str) -> str:
        words = key.split(".")
        parts = (renamed.get(".".join(words[: at + 1]), f".{word}") for at, word in enumerate(words))
        return "".join(parts).removeprefix(".")

    return {key: lasting(key) for key in state if not _OF_THE_RUN.search(key)}


def _by_entry(prefix: str, paths: Any) -> dict[str, str]:
    return {f"{prefix}.{index}": f"[{_entry(path)}]" * bool(_entry(path)) for index, path in enumerate(paths)}


def _shape(value: Any) -> str:
    return str(list(getattr(value, "shape", ())))


def _listing(reasons: dict[str, str]) -> str:
    lines = [f"  {key}: {reason}" for key, reason in reasons.items()]
    return "\n".join(lines[:_SHOWN] + [f"  and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN))


def _refusal(reason: str) -> ConfError:
    return ConfError(f"{_SETTING}: {reason}", setting=_SETTING)
