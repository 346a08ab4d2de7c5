"""Parses gin text into statements, and explains what is wrong with text that does not parse."""

import re
import tokenize
import unicodedata
from collections.abc import Callable
from typing import Any

from gin import config_parser

from alf_async.config import registry
from alf_async.config.errors import LocatedError
from alf_async.config.values import Macro, Reference

_STRING_OR_COMMENT = re.compile(
    r"""(?s:'{3}.*?'{3}|"{3}.*?"{3})|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|\#.*""", re.VERBOSE
)
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_KEYWORDS = {
    **dict.fromkeys(("true", "yes", "on"), "True"),
    **dict.fromkeys(("false", "no", "off"), "False"),
    **dict.fromkeys(("none", "null", "nil"), "None"),
}
# Patterns in a line whose strings are emptied and whose comment is gone. The first that matches explains it.
_MISTAKES = {
    r"^\s*(//|;|/\*|--)|\s//\s*[A-Za-z]": "Comments start with #.",
    r"^\s*include\b(?!\s*''\s*$)": "Write an include as: include 'base.gin'",
    r"^\s*(import|from)\b": "Write one import a line, as: import my_module",
    r"^\s*%": "Define a macro without the %, as in: RATE = 0.01",
    r"^\s*[\w./]+\s*:\s*[^\s=]": "Write = between a name and its value.",
    r"^\s*[\w.]+\(": "This looks like Python. Give a Python conf the suffix .py.",
    r"==|:=": "Write a single = between a name and its value.",
    r"=\s*$": "The value is missing. It must start on the line of the =.",
    r";": "Write one setting a line, with no semicolon.",
    r"@[\w./]+\(\s*[^\s)]": "A reference takes no arguments. Set each on a line of its own: Name.x = 1",
    r"=\s*-?\d+([,\s]\d+)+\s*$": "Write one number as 0.5 or 100_000, and several in brackets: [64, 64]",
    r"=[^\[({]*,\s*$": "Remove the comma at the end of the line.",
    r"(?<![\w.])(?<![eE][-+])0+[1-9]": "Write the number without leading zeros.",
    r"(?i)[=,:\[(]\s*-?(\w+\.)?(inf|infinity|nan)\b": "gin has no inf or nan. Write a finite number.",
    r"=\s*-\s*[%@]": "gin does no arithmetic, so it cannot negate this. Write the value itself.",
}


def parse(text: str, origin: Callable[[int], str], in_shell: bool = False) -> list[Any]:
    """The statements in `text`. `origin` turns a line number into the start of an error's message."""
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


def odd_character(line: str) -> str | None:
    """Explain a character outside strings and comments that word processors and web pages bring in."""
    for character in _code(line):
        if character.isascii() or character.isalnum():
            continue
        name = unicodedata.name(character, "character").lower()
        if "quotation" in name or "accent" in name or "prime" in name:
            return f"Replace the curly quotes ({character}) with straight ones: ' or \"."
        if unicodedata.category(character) == "Zs":
            return f"Replace the {name} (U+{ord(character):04X}) with an ordinary space."
        if "minus" in name or unicodedata.category(character) == "Pd":
            return f"Replace the {name} ({character}) with an ordinary -."
        return f"Remove or retype the {name} (U+{ord(character):04X})."
    return None


class _Delegate(config_parser.ParserDelegate):  # type: ignore[misc]
    """Keeps references and macros as written, since what they name may be defined later."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Parser(config_parser.ConfigParser):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        self.statement_line = 1
        super().__init__(text + "\n", _Delegate())

    def parse_statement(self) -> Any:
        self._skip_whitespace_and_comments()
        self.statement_line = self.current_token.start[0]
        return super().parse_statement()

    def _parse_identifier(self) -> str:
        self.statement_line = self.current_token.start[0]  # Each line of a block starts with one.
        return super()._parse_identifier()

    def _maybe_parse_basic_type(self) -> tuple[bool, Any]:
        is_negated = self.current_token.string == "-"
        parsed, value = super()._maybe_parse_basic_type()
        if is_negated and not parsed:  # gin would read -%X as %X.
            self._raise_syntax_error("Only a number can follow a minus sign.")
        return parsed, value


def _code(text: str) -> str:
    """`text` with the same lines, but empty strings and no comments."""
    return _STRING_OR_COMMENT.sub(
        lambda found: "" if found[0].startswith("#") else "''" + "\n" * found[0].count("\n"), text
    )


def _diagnose(text: str, error: Exception, start: int, in_shell: bool) -> tuple[int, str]:
    """The line to blame and what to do about it. `start` is the first line of the failing statement."""
    lines = text.split("\n")
    number = min(getattr(error, "lineno", None) or start, len(lines))
    if isinstance(error, IndentationError):
        return number, "The indentation matches no line above. Start each setting at the margin."
    if isinstance(error, TypeError):
        return number, "A list or dict cannot be a dict's key. Use a string, number or tuple."
    if fix := odd_character(lines[number - 1]):
        return number, fix
    code = _code(lines[number - 1])
    if re.search("['\"]", code.replace("''", "")):
        return number, "A quote is never closed. Close it on the same line."
    rest = _code("\n".join(lines[start - 1 :]))
    for opening, closing in ("[]", "()", "{}"):
        if opening in _code("\n".join(lines[start - 1 : number])) and rest.count(opening) > rest.count(
            closing
        ):
            return start, f"The {opening} is never closed. Add the {closing}."
    if "unicodeescape" in str(error):
        return number, "A backslash starts an escape in a string. Write / between folders."
    for pattern, fix in _MISTAKES.items():
        if re.search(pattern, code):
            return number, fix
    reason = error.msg if isinstance(error, SyntaxError) else "The statement is incomplete."
    if fix := _value_mistake(code, reason, in_shell):
        return number, fix
    return number, f"{reason.splitlines()[0]} A setting reads: Configurable.parameter = value"


def _value_mistake(code: str, reason: str, in_shell: bool) -> str | None:
    value = code.partition("=")[2].strip()
    word = found[1] if (found := re.search(r"Failed to parse token '-?(\w+)'", reason)) else None
    if word and word.lower() in _KEYWORDS:
        return f"Write {_KEYWORDS[word.lower()]} in place of {word}."
    if word and any(word == entry.name for entry in registry.entries()):
        return f"Write @{word} to refer to the configurable."
    if word and f"{word}(" in code:
        return f"gin cannot call {word}(). Write the result, or use a .py conf."
    if word or re.match(r"[~/]|\.+/", value):
        word = value if re.fullmatch(r"[^\[({]+", value) else word
        shell = " The shell removes quotes, so put the whole override in double ones." if in_shell else ""
        return f"Put quotes around a string: '{word}'. A reference starts with @ and a macro with %.{shell}"
    if (ratio := re.fullmatch(rf"({_NUMBER})\s*/\s*({_NUMBER})", value)) and float(ratio[2]):
        return f"gin does no arithmetic. Write {float(ratio[1]) / float(ratio[2])!r}, or use a .py conf."
    if re.search(r"[\w)\]]\s*(\*\*?|[/+^]|(?<!\d[eE])-)\s*[\d(%\[]", code.partition("=")[2] or code):
        return "gin does no arithmetic. Write the result, or use a .py conf."
    if number := re.fullmatch(rf"({_NUMBER})\s*[A-Za-z%]+", value):
        return f"Write the number alone, with no unit or suffix after {number[1]}."
    return None
