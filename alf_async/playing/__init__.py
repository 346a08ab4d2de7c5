"""Uses a trained policy: plays it in its env, or exports it."""
