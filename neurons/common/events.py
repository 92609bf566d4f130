"""Log lines that carry figures. JSON logs, Prometheus and W&B all read them, so nodes know none of those."""

from loguru import logger

Figure = float | str


def log_event(event: str, message: str, level: str = "INFO", **figures: Figure) -> None:
    logger.opt(depth=1).bind(event=event, figures=figures).log(level, message)
