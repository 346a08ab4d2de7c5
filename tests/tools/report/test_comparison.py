"""The figure of several runs."""

import numpy as np
import pytest
from tools.report.made_up import trial

from alf_async.tools.report.comparison import comparison, group_runs
from alf_async.tools.report.run import load_runs


@pytest.mark.parametrize(("steps", "dotted_until"), [(104, 0), (150, 150)])
def test_a_seed_that_outlasts_the_others_is_dotted_unless_by_moments(tmp_path, steps, dotted_until):
    trial(tmp_path / "1", "TrainerConfig.random_seed=1")
    trial(tmp_path / "2", "TrainerConfig.random_seed=2", steps=steps, pay=3)
    dotted, solid = (
        line.get_xydata() for line in comparison(group_runs(load_runs([tmp_path]))).axes[0].lines
    )
    assert solid[np.isfinite(solid[:, 1])][-1].tolist() == [100, 20]
    assert dotted[dotted[:, 1] == 30, 0].max(initial=0) == dotted_until
