"""Tell the demo's findings twice: on the terminal as they come, and as Markdown."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table


class Report:
    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = 120
        self._parts = ["# h3-packs demo"]

    @property
    def markdown(self) -> str:
        return "\n\n".join(self._parts) + "\n"

    def heading(self, text: str) -> None:
        self.console.print(f"\n{text}", style="bold")
        self._parts.append(f"## {text}")

    def say(self, text: str) -> None:
        self.console.print(text)
        self._parts.append(text)

    def quote(self, who: str, text: str) -> None:
        """What a node showed."""
        self.console.print(f"{who} says:")
        self.console.print(Padding(text, (0, 0, 0, 4), expand=False), style="cyan")
        self._parts.append(f"{who} says:\n\n```text\n{text}\n```")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD)
        for index, name in enumerate(header):
            table.add_column(name, justify="right" if index else "left")
        for row in rows:
            table.add_row(*row)
        self.console.print(table)
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
        self._parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))

    @contextmanager
    def progress(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """A bar on a terminal, and one line in a log."""
        if not self.console.is_terminal:
            self.console.print(f"  sampling: {label}")
            yield lambda done, total: None
            return
        columns = TextColumn(f"  {label}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, console=self.console, transient=True) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
