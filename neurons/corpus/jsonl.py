"""One field of each line of JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from neurons.common.errors import UserError

SUFFIXES = {".jsonl", ".ndjson", ".json-lines", ".jsonlines", ".ldjson", ".json"}
MAX_LINE_CHARS = 2**26  # A line is held in memory whole.
BLANK = " \t\r\n\ufeff"  # Files that were joined end to end keep their byte order marks.
SURROGATE = re.compile("[\ud800-\udfff]")
TYPES = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}
RULE = "JSON Lines has one whole object on each line"


def documents(text: TextIO, path: Path, field: str) -> Iterator[tuple[int, str]]:
    """The number and the text of each line that is not blank. Null gives an empty text."""
    lines = iter(partial(text.readline, MAX_LINE_CHARS + 1), "")
    for number, line in enumerate(lines, start=1):
        place = f"{path}, line {number}"
        if len(line) > MAX_LINE_CHARS and not line.endswith("\n"):
            raise UserError(
                f"{place} has over {MAX_LINE_CHARS:,} characters; split it, or save it as a text file"
            )
        if source := line.strip(BLANK):
            yield number, _text(_parse(source, place), field, place)


def starts_like(start: str, field: str) -> bool:
    """Whether the first line of a file looks like an object with this field."""
    line = start.lstrip(BLANK).partition("\n")[0]
    return re.match(r'{\s*"', line) is not None and re.search(rf'"{re.escape(field)}"\s*:', line) is not None


def missing_field(place: object, field: str, found: Iterable[str]) -> UserError:
    names = [f"{name!r:.40}" for name in found]
    if len(names) > 30:
        names[30:] = ["..."]
    return UserError(
        f"{place} has no field {field!r} (fields found: {', '.join(names) or 'none'}); "
        "give `data prepare --field` the one with the text"
    )


def _parse(source: str, place: str) -> object:
    try:
        return json.loads(source, strict=False)  # A raw tab in a string has only one meaning.
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise UserError(f"{place} is not valid JSON ({reason}); {RULE}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place} is not valid JSON (a number is too long, or it is nested too deeply)"
        ) from error


def _text(record: object, field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise UserError(f"{place} is not a JSON object; {RULE}")
    if field not in record:
        raise missing_field(place, field, record)
    value = record[field]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(
            f"{place} has {TYPES[type(value)]} in {field!r}, not text; fix it, or name another --field"
        )
    # JSON can spell half of a surrogate pair, and no tokenizer takes one.
    return value if value.isascii() else SURROGATE.sub("\ufffd", value)
