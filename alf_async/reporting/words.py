"""Numbers and names as the report writes them."""


def short_time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{number(seconds * scale, 3)} {unit}"


def number(value: float | None, digits: int = 4) -> str:
    """To so many significant digits, but whole numbers in full."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def percent(share: float) -> str:
    return "under 0.01%" if 0 < share < 1e-4 else f"{number(100 * share, 3)}%"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Spells out control characters, and the bytes of a file's name that were not text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
