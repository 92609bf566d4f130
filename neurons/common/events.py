"""Log lines that carry figures. JSON logs, Prometheus and W&B all read them, so nodes know none of those."""

from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from gauntlet.loss_score import MeasurementError
from neurons.common.errors import Outage

Figure = float | str


def log_event(event: str, message: str, level: str = "INFO", **figures: Figure) -> None:
    logger.opt(depth=1).bind(event=event, figures=figures).log(level, message)


@contextmanager
def log_outage(what: str) -> Iterator[None]:
    """An outage, or a measurement that fails, ends the block with a warning. Bugs still raise."""
    try:
        yield
    except (Outage, MeasurementError) as error:
        log_event("outage", f"Could not {what}: {str(error)!a}", "WARNING")
