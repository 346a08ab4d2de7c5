"""A scripted controller for Pendulum-v1: it pumps energy in, and catches the pendulum at the top."""

import numpy as np

import alf_async as alf


@alf.configurable
def swing_up(observation):
    cosine, sine, speed = observation
    if cosine > 0.85:
        return [-12 * np.arctan2(sine, cosine) - 2.5 * speed]
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return [missing_energy * np.copysign(1, speed)]
