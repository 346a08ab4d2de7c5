import pytest
from hypothesis import given
from hypothesis import strategies as st
from internal.config import decode

LINES = "include 'base.gin'\n# {0}\ncreate_environment.env_kwargs = {{'name': '{0}'}}\n"
PRINTABLE = st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="\ufeff")
WESTERN = st.lists(
    st.sampled_from(["Größe", "crème", "5 µs", "90°", "€", "\u2013", "añejo", "x", " "]), max_size=6
)


@given(st.text(PRINTABLE, max_size=40), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_unicode_comes_back_as_it_was_written(words, encoding):
    assert decode(LINES.format(words).encode(encoding)) == LINES.format(words)


@given(WESTERN, st.sampled_from(["cp1252", "utf-8"]))
def test_western_text_needs_no_byte_order_mark(words, encoding):
    text = LINES.format(" ".join(words))
    assert decode(text.encode(encoding)) == text


@given(
    st.text(PRINTABLE, max_size=4) | st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=30)
)
def test_utf_8_however_short_or_odd_is_itself(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_a_comment_in_another_encoding_leaves_the_settings_whole(encoding):
    comment = "робот" if encoding == "cp1251" else "速度、制御。"
    assert decode(f"# {comment}\nA.x = 1\n".encode(encoding)).split("\n")[1:] == ["A.x = 1", ""]
