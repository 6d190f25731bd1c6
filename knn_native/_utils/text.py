"""Formats text for messages and terminals."""


def escape_text(value: object) -> str:
    """Return `str(value)` with control characters escaped, which prevents terminal escapes and line breaks."""
    text = str(value)
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_plot_label(value: object, width: int = 24, max_lines: int = 2) -> str:
    """Wrap a label, elide its middle if it is too long, and escape dollar signs, which Matplotlib parses as math."""
    import textwrap

    text = escape_text(value)
    max_characters = (width - 4) * max_lines
    if len(textwrap.wrap(text, width)) > max_lines:
        text = f"{text[: max_characters * 2 // 3]}\u2026{text[-(max_characters // 3) :]}"
    return textwrap.fill(text, width).replace("$", r"\$")
