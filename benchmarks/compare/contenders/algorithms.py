"""Ways to note the time of each of our updates."""

import alf_async as alf
from alf_async.algorithms import SacAlgorithm, Update
from compare.stamps import own_stamps


@alf.configurable
class UpdateStamps(alf.Observer):
    def on_update(self, metrics):
        own_stamps("updates").add_now()


@alf.configurable
class StampedSac(SacAlgorithm):
    def update(self, batch):
        own_stamps("updates").add_now()
        return super().update(batch)


@alf.configurable
class SacWithoutGradients(SacAlgorithm):
    """Its network chooses every action. The trainer samples each batch and sends the weights, as ever."""

    def follow_schedule(self, progress):
        """Leaves out the warm-up's random actions."""

    def update(self, batch):
        own_stamps("updates").add_now()
        return Update({})
