import os

from alf_async.realtime.output import CapturedOutput


def test_whole_lines_are_relayed_and_then_take_no_memory(capsys):
    output = CapturedOutput("child")
    descriptor = output.descriptor.fileno()
    for _ in range(20):
        os.write(descriptor, b"x" * 99_999 + b"\n")
        output.relay()
    os.write(descriptor, b"unfinished")
    output.relay()
    assert capsys.readouterr().err == f"[child] {'x' * 99_999}\n" * 20
    assert os.fstat(descriptor).st_blocks * 512 < 200_000
    output.close()
    assert capsys.readouterr().err == "[child] unfinished\n"
