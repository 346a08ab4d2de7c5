import json
import os
import pickle
import shutil
import subprocess
import sys
import warnings

import cloudpickle
import gymnasium
import pytest
from config.toys import Kitchen
from folders import ROOT, TESTS, python_path
from internal.config import Conf, load_conf
from internal.core import StorageError

from alf_async import ConfError

DEFINES_THINGS = """
    import dataclasses, gin, gymnasium
    from alf_async import config as package

    @configurable
    @dataclasses.dataclass(frozen=True)
    class Recipe:
        eggs: "int" = 1

    @gin.configurable
    def whisk(speed=1):
        return speed

    @configurable
    class Stove(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, rings: int = 1):
            self.rings = rings

    gymnasium.register("Stove-v0", entry_point=Stove)
    config({"Recipe.eggs": 3e0, "Stove.rings": 4, "whisk.speed": 2})
    config("Kitchen", oven_ctor=lambda: (dataclasses.asdict(Recipe()), Stove().rings, package.__name__))
"""
MADE = "({'eggs': 3}, 4, 'alf_async.config')"


def in_new_process(code, pickled):
    paths = python_path(TESTS, ROOT)
    command = [sys.executable, "-c", f"import pickle, sys; sent = pickle.load(sys.stdin.buffer); {code}"]
    done = subprocess.run(
        command, input=pickled, capture_output=True, env={**os.environ, "PYTHONPATH": paths}
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


@pytest.fixture
def composed(write):
    """A conf with an include, a Python conf of the same name elsewhere, and a module that binds."""
    write("config('Kitchen', vegan=True)", "confs/beside_diet.py")
    write("import beside_diet\nKitchen.dish = 'crème'", "confs/base.gin")
    write("config('Kitchen', minutes=5)", "confs/parts/main.py")
    main = write("import_config('base.gin')\nimport_config('parts/main.py')", "confs/main.py")
    return load_conf(main, ["Kitchen.guests = 9"])


COMPOSED = Kitchen(vegan=True, dish="crème", minutes=5, guests=9)


def test_apply_ignores_later_edits(composed, write):
    for name in ("beside_diet.py", "base.gin", "main.py"):
        write("broken (", f"confs/{name}")
    load_conf(write(""))
    composed.apply()
    assert Kitchen() == COMPOSED


def test_another_process_applies_it_without_the_files_or_torch(composed, tmp_path):
    shutil.rmtree(tmp_path / "confs")
    code = "from config.toys import Kitchen; sent.apply(); print(ascii(Kitchen()), 'torch' in sys.modules)"
    assert in_new_process(code, pickle.dumps(composed)) == f"{Kitchen()!a} False"


def test_a_conf_that_defines_things_can_be_applied_again(write):
    conf = load_conf(write(DEFINES_THINGS, "my-conf.v2.py"))
    with warnings.catch_warnings(action="error"):
        conf.apply()
    assert str(Kitchen().oven_ctor()) == MADE
    assert gymnasium.make("Stove-v0").unwrapped.rings == 4
    del gymnasium.registry["Stove-v0"]


def test_what_a_conf_defines_keeps_its_bindings_in_a_process_without_the_conf(write):
    load_conf(write(DEFINES_THINGS, "main.py"))
    del gymnasium.registry["Stove-v0"]
    assert in_new_process("print(sent())", cloudpickle.dumps(Kitchen().oven_ctor)) == MADE


def test_a_saved_conf_survives_a_move_and_the_loss_of_the_originals(composed, write, tmp_path):
    saved = composed.save(tmp_path / "run")
    assert "crème" in (saved / "base.gin").read_text(encoding="utf-8")
    assert (saved / "overrides.txt").read_text() == "Kitchen.guests = 9\n"
    (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "confs")
    load_conf(write(""))
    restored = Conf.load_saved(tmp_path / "moved")
    assert restored == composed
    restored.apply()
    assert Kitchen() == COMPOSED


def test_a_different_conf_is_saved_beside_the_earlier_one(write, tmp_path):
    first, second = (load_conf(write(f"Kitchen.guests = {guests}")) for guests in (3, 4))
    folders = [conf.save(tmp_path / "run") for conf in (first, first, second)]
    assert [folder.name for folder in folders] == ["conf_001", "conf_001", "conf_002"]
    assert (folders[0] / "main.gin").read_text() == "Kitchen.guests = 3"
    assert Conf.load_saved(tmp_path / "run") == second


def test_a_failed_save_leaves_nothing(composed, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(StorageError, match="No space left"):
        composed.save(tmp_path / "run")
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize(("manifest", "said"), [("{", "damaged"), (json.dumps({"version": 99}), "Upgrade")])
def test_a_saved_conf_that_cannot_be_read_is_explained(composed, tmp_path, manifest, said):
    with pytest.raises(ConfError, match="holds no saved conf"):
        Conf.load_saved(tmp_path / "run")
    (composed.save(tmp_path / "run") / "manifest.json").write_text(manifest)
    with pytest.raises(ConfError, match=said):
        Conf.load_saved(tmp_path / "run")
