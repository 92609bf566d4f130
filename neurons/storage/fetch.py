"""Reading something that several buckets may hold, none of which is trusted."""

from collections.abc import Callable, Iterable
from itertools import product

from neurons.common.errors import FormatError, Outage
from neurons.common.threads import Result
from neurons.storage import Store, StoreError

Place = tuple[str, str]  # an address and a key


class NotFound(Outage):
    """No place gave the right bytes. The message says what the first one gave."""


def fetch(
    store: Store,
    places: Iterable[Place],
    parse: Callable[[bytes], Result],
    *,
    limit: int,
    timeout_s: float,
    start: int = 0,
    tries: int = 1,
) -> Result:
    """What `parse` makes of the first place whose bytes it does not refuse with a FormatError.

    All places are tried in turn, up to `tries` times over.
    """
    faults = []
    for _, (address, key) in product(range(tries), places):
        try:
            data = store.read(address, key, limit=limit, timeout_s=timeout_s, start=start)
            if data is not None:
                return parse(data)
            faults.append(f"nothing at {key}")
        except (StoreError, FormatError) as error:
            faults.append(f"{error} ({key})")
    raise NotFound(faults[0] if faults else "no bucket is known that could hold it")
