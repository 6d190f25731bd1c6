"""Queues the notices for standard error. They are printed only on success, so that a failure prints one line."""

import sys
from collections.abc import Sequence

from knn_native._utils.text import escape_text

_pending_notices: list[str] = []


def add_notice(text: str) -> None:
    _pending_notices.append(text)


def flush_notices() -> None:
    for text in _pending_notices:
        print(escape_text(text), file=sys.stderr)
    _pending_notices.clear()


def print_error(message: str) -> None:
    """Discard the pending notices, and print `message` instead."""
    _pending_notices.clear()
    print(escape_text(f"knn-native: {message}"), file=sys.stderr)


def format_list(items: Sequence[str], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` of `items`, followed by the number omitted."""
    text = separator.join(items[:max_items])
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text
