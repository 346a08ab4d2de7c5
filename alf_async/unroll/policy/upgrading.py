"""Lets a module load what an earlier release stored of it."""

from typing import Any

from torch import nn


class Upgradable(nn.Module):
    """Its state_dict has changed since a release, so `load_state_dict` upgrades what it is given."""

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        """Brings the entries that begin with `prefix` up to date, in place. Current ones stay as they are."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any, **keywords: Any) -> None:
        self.upgrade(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)


def upgraded(stored: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Returns a stored state_dict as `module` would load it, for comparing the two."""
    stored = dict(stored)
    for name, each in module.named_modules(remove_duplicate=False):
        if isinstance(each, Upgradable):
            each.upgrade(stored, f"{name}." if name else "")
    return stored
