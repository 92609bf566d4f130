"""A node's log, readable or as JSON lines. Every line passes through one filter for secrets."""

import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from loguru import logger

from neurons.common.errors import UserError
from neurons.common.sanitize import sanitize
from neurons.runtime.settings import KEY_VARIABLES, Settings

if TYPE_CHECKING:
    from loguru import Message

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")
HIDDEN = "[hidden]"
SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|API_KEY|^BT_PW_")
LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
SIGNED_QUERY = re.compile(r"X-Amz-(Signature|Credential)=[^&\s]+")
SHORTEST_SECRET = 6  # Hiding "1" or "true" would garble every line.


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    named = (v for k, v in os.environ.items() if SECRET_NAME.search(k) or k in KEY_VARIABLES.values())
    for secret in sorted({value.strip() for value in (*named, *secrets)}, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return SIGNED_QUERY.sub(HIDDEN, LOGIN.sub(f"{HIDDEN}@", text))


def configure(settings: Settings, role: str, stream: TextIO | None = None) -> None:
    level = "debug" if settings.debug else settings.log_level.lower()
    if level not in LEVELS:
        raise UserError(f"--log-level is {settings.log_level!r}; choose {', '.join(LEVELS)}")
    if settings.log_format.lower() not in FORMATS:
        raise UserError(f"--log-format is {settings.log_format!r}; choose {' or '.join(FORMATS)}")
    as_json = settings.log_format.lower() == "json"

    def write(message: "Message") -> None:
        record = message.record
        text = record["message"]
        if failure := record["exception"]:  # Loguru's own traceback would show the values of variables.
            text += "\n" + "".join(traceback.format_exception(failure.value)).rstrip()
        text = redact(text)
        name = record["level"].name
        if as_json:
            fields = {"time": record["time"].isoformat(), "level": name, "role": role, "message": text}
            event = {key: record["extra"][key] for key in ("event", "figures") if key in record["extra"]}
            line = json.dumps(fields | event)
        else:
            lines = text.split("\n") if failure else [text]
            line = f"{record['time']:%Y-%m-%d %H:%M:%S} {name:<7} " + "\n".join(map(sanitize, lines))
        print(line, file=stream or sys.stderr, flush=True)

    logger.remove()
    logger.add(write, level=level.upper(), format="{message}", diagnose=False)
    # Libraries warn through `logging`. Their debug output holds signed requests, so it is left out.
    logging.basicConfig(handlers=[_ToLoguru()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


class _ToLoguru(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.debug("{}: {}", record.name, record.getMessage())
