"""Machine code is built in, and loaded from, only folders that nobody else can write to."""

import os
import stat
import subprocess
import sys

import pytest
from internal.core import private_folder


def shared(path, mode=0o777):
    path.mkdir()
    path.chmod(mode)
    return path


def test_a_new_folder_is_private_also_below_a_sticky_one(tmp_path):
    made = private_folder(shared(tmp_path / "tmp", 0o1777) / "a/b")
    assert {stat.S_IMODE(each.stat().st_mode) for each in (made, made.parent)} == {0o700}


@pytest.mark.parametrize("name", ["open", "open/below", "link/below", "sticky"])
def test_a_folder_that_others_can_fill_or_replace_is_refused(tmp_path, name):
    (tmp_path / "link").symlink_to(shared(tmp_path / "open"))
    shared(tmp_path / "sticky", 0o1777)
    with pytest.raises(PermissionError, match="other users can write to"):
        private_folder(tmp_path / name)


def test_a_folder_of_another_user_is_refused(tmp_path, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(PermissionError, match="is not a folder of yours"):
        private_folder(tmp_path)


ADDING = """
from alf_async.unroll.policy.compiled.caching import cached_jit

@cached_jit("i8(i8)")
def add_one(number):
    return number + 1

assert add_one(1) == 2
"""


@pytest.mark.system
@pytest.mark.parametrize("has_a_private_one", [True, False])
def test_numba_caches_in_a_private_folder_or_not_at_all(tmp_path, has_a_private_one):
    pytest.importorskip("numba")
    (script := tmp_path / "adding.py").write_text(ADDING)
    open_folder = shared(tmp_path / "open")
    home = tmp_path / "own" if has_a_private_one else open_folder
    folders = {"NUMBA_CACHE_DIR": str(open_folder), "XDG_CACHE_HOME": str(home)}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | folders, capture_output=True, text=True, check=True
    )
    places = {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nb[ic]")}
    assert places == ({"own"} if has_a_private_one else set())
    assert ("Numba compiles anew" in done.stderr) != has_a_private_one
