"""Parses gin text into statements and values, and explains what is wrong with text that does not parse."""

import copy
import dataclasses
import itertools
import re
import tokenize
from collections.abc import Callable, Iterator
from typing import Any

from gin import config_parser
from gin.config import ConfigurableReference

from alf_async.config import registry
from alf_async.config.errors import LocatedError, located, require_shallow
from alf_async.core.validation import Pending

_STRING_OR_COMMENT = re.compile(
    r"""(?s:'{3}.*?'{3}|"{3}.*?"{3})|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|\#.*""", re.VERBOSE
)
_KEYWORDS = {"true": "True", "false": "False", "none": "None", "null": "None"}
# These patterns are sought in the failing line, with its strings emptied and its comment removed. The first
# one that matches explains the error.
_MISTAKES = {
    r"[^\x00-\x7f]": "Retype what is not ASCII outside the strings, such as curly quotes or a long dash.",
    r"^\s*include\b(?!\s*''\s*$)": "Write an include as: include 'base.gin'",
    r"^\s*[\w.]+\(": "This looks like Python. Give a Python conf the suffix .py.",
    r"=\s*$": "The value is missing. It must start on the line of the =.",
    r"@[\w./]+\(\s*[^\s)]": "A reference takes no arguments. Set each on a line of its own: Name.x = 1",
    r"=[^\[({]*,\s*$": "Remove the comma at the end of the line.",
    r"=\s*(-\s*[%@]|(-?[\d.]+(e-?\d+)?|%\w+)\s*[-+*/])": "gin does no arithmetic. Write the result.",
}


@dataclasses.dataclass(frozen=True)
class Macro:
    """A `%name` as it was written, before it is looked up."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Reference:
    """An `@scope/name` or `@scope/name()` as it was written, before it is looked up."""

    scoped_name: str
    is_call: bool

    def __repr__(self) -> str:
        return f"@{self.scoped_name}{'()' * self.is_call}"


@dataclasses.dataclass(frozen=True, repr=False)
class Call(Pending):
    """A resolved `@name()`. It runs each time the value is supplied."""

    name: str
    target: Callable[[], Any]

    def __repr__(self) -> str:
        return f"@{self.name}()"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A deep copy is how gin's own wrapper asks a reference for its value.
        return self.target()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested lists, tuples and dicts with `function` applied to everything else."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def supplied(value: Any) -> Any:
    """Returns the value as a configurable receives it.

    Its calls are made, its lists, tuples and dicts are new, and all other objects are shared.
    """
    return map_leaves(
        lambda leaf: copy.deepcopy(leaf) if isinstance(leaf, Call | ConfigurableReference) else leaf, value
    )


def parse(text: str, origin: Callable[[int], str], in_shell: bool = False) -> list[Any]:
    """Returns the statements in `text`. `origin` turns a line number into the start of a message.

    `in_shell` says that the text is an override, from which a shell may have removed the quotes.
    """
    levels = itertools.accumulate(1 if each in "([{" else -1 for each in re.findall(r"[][(){}]", _code(text)))
    with located(origin(1)):
        require_shallow(max(levels, default=0), "Brackets")
    parser = None
    try:
        parser = _Parser(text)
        return list(parser)
    except (SyntaxError, tokenize.TokenError, TypeError) as error:
        start = parser.statement_line if parser else 1
        line_number, fix = _diagnose(text, error, start, in_shell)
        line = text.split("\n")[line_number - 1].strip()
        quoted = "" if in_shell else f"\n    {line}"
        raise LocatedError(f"{origin(line_number)}: {fix}{quoted}") from None


class _Delegate(config_parser.ParserDelegate):  # type: ignore[misc]
    """Keeps references and macros as written, since what they name may be defined later."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Parser(config_parser.ConfigParser):  # type: ignore[misc]
    """gin's parser, which also remembers the line on which the current statement began."""

    def __init__(self, text: str) -> None:
        self.statement_line = 1
        super().__init__(text + "\n", _Delegate())

    def parse_statement(self) -> Any:
        self._skip_whitespace_and_comments()
        self.statement_line = self.current_token.start[0]
        return super().parse_statement()

    def _parse_identifier(self) -> str:
        self.statement_line = self.current_token.start[0]  # Each line of a block starts with a name.
        return super()._parse_identifier()

    def _maybe_parse_basic_type(self) -> tuple[bool, Any]:
        is_negated = self.current_token.string == "-"
        parsed, value = super()._maybe_parse_basic_type()
        if is_negated and not parsed:  # gin would read -%X as %X.
            self._raise_syntax_error("Only a number can follow a minus sign.")
        return parsed, value


def _code(text: str) -> str:
    """Returns `text` with its strings emptied and its comments removed. The lines keep their numbers."""
    return _STRING_OR_COMMENT.sub(
        lambda found: "" if found[0].startswith("#") else "''" + "\n" * found[0].count("\n"), text
    )


def _diagnose(text: str, error: Exception, start: int, in_shell: bool) -> tuple[int, str]:
    """Returns the line to blame and what to do about it. The failing statement begins on line `start`."""
    lines = text.split("\n")
    number = min(getattr(error, "lineno", None) or start, len(lines))
    if isinstance(error, IndentationError):
        return number, "The indentation matches no line above. Start each setting at the margin."
    code = _code(lines[number - 1])
    if re.search("['\"]", code.replace("''", "")):
        return number, "A quote is never closed. Close it on the same line."
    so_far, rest = _code("\n".join(lines[start - 1 : number])), _code("\n".join(lines[start - 1 :]))
    for opening, closing in ("[]", "()", "{}"):
        if opening in so_far and rest.count(opening) > rest.count(closing):
            return start, f"The {opening} is never closed. Add the {closing}."
    for pattern, fix in _MISTAKES.items():
        if re.search(pattern, code):
            return number, fix
    reason = error.msg if isinstance(error, SyntaxError) else "The value is incomplete or impossible."
    value = code.partition("=")[2].strip()
    if found := re.search(r"Failed to parse token '-?([A-Za-z_]\w*)'", reason) or re.match(
        r"(\.*[/~])", value
    ):
        return number, _bare_word_fix(found[1], value, in_shell)
    return number, f"{reason.splitlines()[0]} A setting reads: Configurable.parameter = value"


def _bare_word_fix(word: str, value: str, in_shell: bool) -> str:
    if word.lower() in _KEYWORDS:
        return f"Write {_KEYWORDS[word.lower()]} in place of {word}."
    if any(word == entry.name for entry in registry.entries()):
        return f"Write @{word} to refer to the configurable."
    if f"{word}(" in value:
        return f"gin cannot call {word}(). Write the result, or use a .py conf."
    word = value if re.fullmatch(r"[^\[({]+", value) else word
    shell = " The shell removes quotes, so put the whole override in double ones." if in_shell else ""
    return f"Put quotes around a string: '{word}'. A reference starts with @ and a macro with %.{shell}"
