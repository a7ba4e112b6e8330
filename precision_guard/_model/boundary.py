"""The line between the guard's own work and the run, which no failure of that work may cross."""

from collections.abc import Callable


class Boundary:
    """Ends a block at its first exception, hands that to `on_error`, and lets the program go on.

        with boundary:
            return measure()
        return None

    It is a class, since every step enters one, and a generator would cost more.
    """

    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._on_error(error)
        return True


SILENT = Boundary(lambda _: None)
"""For work that has another way to its answer."""
