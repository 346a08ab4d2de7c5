import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from alf_async.training.recording.messages import MessageKind, Sender, receive


@given(st.lists(st.tuples(st.sampled_from(["step", "frame", "read"]), st.integers(1, 12)), max_size=60))
def test_only_frames_are_refused_and_all_else_arrives_in_order(events):
    sender, sent, received = Sender(capacity=150), [], []
    stream = receive(sender.ring)
    for index, (event, size) in enumerate(events):
        frame = np.full((size, 4, 3), index, np.uint8)
        if event == "read":
            received += filter(None, [next(stream)])
        elif event == "step":
            sender.send(MessageKind.STEP, index, bytes([index] * size))
            sent.append((MessageKind.STEP, index, [index] * size))
        elif sender.send_frame(index, frame):
            sent.append((MessageKind.FRAME, index, frame.tolist()))
    while not sender.flush() or sender.ring.unread():
        received += filter(None, [next(stream)])
    assert [(kind, seconds, data.tolist()) for kind, seconds, data in received] == sent
