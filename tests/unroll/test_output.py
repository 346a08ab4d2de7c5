import logging
import os

from alf_async.unroll.process.output import CapturedOutput, marked_log


def test_whole_lines_are_relayed(capsys):
    output = CapturedOutput("child")
    os.write(output.descriptor.fileno(), b"one\ntwo\nunfinished")
    output.relay()
    assert capsys.readouterr().err == "[child] one\n[child] two\n"
    output.close()
    assert capsys.readouterr().err == "[child] unfinished\n"


def test_a_flood_takes_no_memory_and_hides_neither_our_warnings_nor_the_last_words(capsys):
    output = CapturedOutput("child")
    descriptor = output.descriptor.fileno()
    ours = marked_log().format(logging.makeLogRecord({"name": "alf_async", "msg": "first\nsecond"}))
    for flood in [b"x" * 99 + b"\n", b"no line end"] * 10:
        os.write(descriptor, flood * 10_000)
        output.relay()
    os.write(descriptor, f"\n{ours}\n{'y' * 5000}\nthe bus is off\n".encode())
    output.relay()
    assert os.fstat(descriptor).st_blocks * 512 < 200_000
    output.close()
    said = capsys.readouterr().err
    assert len(said) < 50_000 and "bytes of output are left out" in said
    assert "first\n[child] second\n" in said and said.endswith("[child] the bus is off\n")
