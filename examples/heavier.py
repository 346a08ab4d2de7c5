"""Makes a MuJoCo simulator differ from the one that a policy was trained on."""

import alf_async as alf


@alf.configurable
def heavier(env, factor=1.3):
    model = env.unwrapped.model
    model.body_mass[:] *= factor
    model.body_inertia[:] *= factor
    return env
