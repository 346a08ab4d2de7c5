"""Train RL policies on robots, games and simulators that do not wait."""
