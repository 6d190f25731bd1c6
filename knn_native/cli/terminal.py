"""Prints tables and progress bars with Rich. User text is never interpreted as markup."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from knn_native._utils.text import escape_text


@contextmanager
def open_progress_bar(
    title: str, step_count: int = 1, is_enabled: bool = True
) -> Iterator[list[Callable[[float, str], None]]]:
    """Yield one callback for each of `step_count` equal steps. It takes the completed fraction and a stage name.

    The bar is drawn on standard error if that is a terminal, and is erased on exit.
    """
    if not (is_enabled and sys.stderr.isatty()):
        yield [lambda fraction, stage: None] * step_count
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    with Progress(
        title,
        BarColumn(20),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        "left  {task.description}",
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=1e6,
    ) as progress_bar:
        task_id = progress_bar.add_task("", total=step_count)

        def update_progress(step_index: int, fraction: float, stage: str) -> None:
            progress_bar.update(task_id, completed=step_index + fraction, description=stage)

        yield [partial(update_progress, step_index) for step_index in range(step_count)]


def print_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(escape_text(title)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_text(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # prevents wrapping in redirected output
    console.print("", table)
