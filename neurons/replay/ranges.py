"""Sets of windows, kept and written as ranges."""

from dataclasses import dataclass, field

SHOWN = 12  # ranges in a message


@dataclass(frozen=True)
class Span:
    """The windows from `first` to `last`, both included."""

    first: int = 0
    last: int | None = None

    def __contains__(self, window: int) -> bool:
        return self.first <= window and not self.ends_before(window)

    def ends_before(self, window: int) -> bool:
        return self.last is not None and self.last < window


@dataclass
class Ranges:
    pairs: list[tuple[int, int]] = field(default_factory=list)  # the first and last of each

    def add(self, window: int) -> None:
        """Windows must be added in ascending order."""
        if self.pairs and self.pairs[-1][1] == window - 1:
            self.pairs[-1] = self.pairs[-1][0], window
        else:
            self.pairs.append((window, window))

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.pairs)

    def listed(self) -> str:
        shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in self.pairs[:SHOWN])
        more = f" and {len(Ranges(self.pairs[SHOWN:]))} more" if self.pairs[SHOWN:] else ""
        return shown + more

    def __str__(self) -> str:
        return f"window{'' if len(self) == 1 else 's'} {self.listed()}"
