import subprocess

from hypothesis import example, given, settings
from hypothesis import strategies as st
from internal.config import gin_syntax

from alf_async.core.shell import conf_param, shell_line


def pasted(line):
    """The words that a shell makes of it."""
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True)
    return printed.stdout.decode().split("\0")[:-1]


@settings(max_examples=40)
@given(st.text(" '\"\\$`!#%@*?~;&|<>(){}[]\n\taé"))
@example("Bob's demos")
def test_a_folder_of_any_name_reaches_the_command_and_the_conf(name):
    flag, folder, _, override = pasted(f"{shell_line('--root_dir', name)} {conf_param('A.b', name)}")
    [binding] = gin_syntax.parse(override, str)
    assert (flag, folder, binding.value) == ("--root_dir", name, name)


def test_a_plain_name_is_spelt_as_in_the_docs():
    assert conf_param("A.b", "runs/monday") == "--conf_param \"A.b='runs/monday'\""
