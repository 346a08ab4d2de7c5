"""The seven targets, in the order of their numbers."""

from compare.targets import cameras, clock, free_running, ppo, scaling, swaps, updates

TARGETS = [module.TARGET for module in (clock, free_running, cameras, swaps, updates, ppo, scaling)]
