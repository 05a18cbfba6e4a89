"""The one error that users are meant to see, and helpers for wording it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that cannot give a trustworthy map. Each problem names the value found and the remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Problems(list[str]):
    """Gathers problems, so that a user learns of all of them in one run."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(problem for problem in error.problems if problem not in self)

    def refuse_if_any(self) -> None:
        if self:
            raise InputError(*self)


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the name of a file or scan before each problem raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(*(f"{source}: {problem}" for problem in error.problems)) from error


def listing(items: Iterable[object], most: int = 8) -> str:
    """Items joined by commas, cut short where there are many."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
