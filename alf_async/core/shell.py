"""Lines for a user to paste into a shell."""

import re
import shlex

_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'["$`\\!]')


def shell_line(*words: object) -> str:
    """Joins words into a line that a shell splits into the same words, whatever characters they have."""
    return " ".join(_quoted(str(word)) for word in words)


def conf_param(setting: str, value: object) -> str:
    """Returns the command-line flag that gives `setting` this plain value."""
    return shell_line("--conf_param", f"{setting}={value!r}")


def _quoted(word: str) -> str:
    if "'" in word and not _SPECIAL_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'  # shlex would spell each ' as '"'"', which nobody can read
    return shlex.quote(word)
