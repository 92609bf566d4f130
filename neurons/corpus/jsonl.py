"""One field of each line of JSON Lines. A line of any length is read in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from neurons.common.errors import UserError

SUFFIXES = {".jsonl", ".ndjson", ".json-lines", ".jsonlines", ".ldjson"}
LONG_LINE = 2**20  # characters; a longer line is never held whole
BLANK = " \t\n\ufeff"  # files that were joined end to end keep their byte order marks
PARSER = json.JSONDecoder(strict=False)  # a raw tab in a string has only one meaning
STRUCTURE = re.compile(r'["{}\[\]]')
NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
# Whole characters of a string: it stops short of half an escape, and of half a surrogate pair.
CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r'|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=.{6}|.{0,5}")))*+',
    re.DOTALL,
)
LONGEST_ESCAPE = 12
SURROGATE = re.compile("[\ud800-\udfff]")
TYPES = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}


class _BadLine(Exception):
    """The rest of a sentence that starts with the file and the line."""


def documents(chunks: Iterable[str], path: Path, field: str) -> Iterator[tuple[str, Iterable[str]]]:
    """Each document's place and its text, in parts, which must be read before the next is asked for."""
    parts = _line_parts(chunks)
    for number, part in enumerate(parts, start=1):
        while len(part) < LONG_LINE and not part.endswith("\n"):
            part += next(parts)
        if part.strip(BLANK) or not part.endswith("\n"):
            yield f"line {number}", _text(part, parts, field, f"{path}, line {number}")


def starts_like(start: str, field: str) -> bool:
    """Whether a file whose name does not tell starts as JSON Lines with this field would."""
    line = start.lstrip(BLANK).partition("\n")[0]
    return re.match(r'{\s*"', line) is not None and re.search(rf'"{re.escape(field)}"\s*:', line) is not None


def without_surrogates(part: str) -> str:
    """JSON can spell half of a pair, and no tokenizer takes one."""
    return part if part.isascii() else SURROGATE.sub("\ufffd", part)


def missing_field(field: str, found: Iterable[str]) -> str:
    names = [f"{name!r:.40}" for name in found]
    listed = ", ".join(names[:30]) + ", ..." * (len(names) > 30)
    return f"has no field {field!r} (fields found: {listed or 'none'}); name the one with the text in --field"


def _line_parts(chunks: Iterable[str]) -> Iterator[str]:
    """Only a line's last part ends in a newline. `splitlines` would also split at U+2028 in a string."""
    for chunk in chunks:
        *lines, rest = chunk.split("\n")
        yield from (line + "\n" for line in lines)
        yield rest
    yield "\n"


def _rest_of_line(parts: Iterator[str]) -> Iterator[str]:
    for part in parts:
        yield part
        if part.endswith("\n"):
            return


def _text(start: str, parts: Iterator[str], field: str, place: str) -> Iterator[str]:
    try:
        if start.endswith("\n"):
            yield _value(start, field)
        else:
            yield from _LongLine(chain([start], _rest_of_line(parts))).text(field)
    except _BadLine as error:
        raise UserError(f"{place} {error}") from error


def _parse(source: str) -> object:
    try:
        return PARSER.decode(source)
    except json.JSONDecodeError as error:
        raise _not_json(error.msg.removesuffix(" at").removesuffix(" starting")) from error
    except (ValueError, RecursionError) as error:
        raise _not_json("a number is too long, or it is nested too deeply") from error


def _not_json(reason: str) -> _BadLine:
    return _BadLine(f"is not valid JSON ({reason}); JSON Lines has one whole object on each line")


def _value(line: str, field: str) -> str:
    record = _parse(line.strip(BLANK))
    if not isinstance(record, dict):
        raise _BadLine("is not a JSON object; JSON Lines has one whole object on each line")
    if field not in record:
        raise _BadLine(missing_field(field, record))
    if (value := record[field]) is None or isinstance(value, str):
        return value or ""
    raise _BadLine(f"has {TYPES[type(value)]} in {field!r}, not text; fix it, or name another --field")


class _LongLine:
    """Passes the field's string on as it comes, and keeps an outline: the keys, with emptied values.

    The outline then goes through the checks of a short line.
    """

    def __init__(self, parts: Iterator[str]) -> None:
        self._parts, self._held, self._at = parts, "", 0

    def text(self, field: str) -> Iterator[str]:
        outline, depth, key, found = "", 0, "", False
        while (step := self._until_structure()) is not None:
            between, mark = step
            outline += between * (depth <= 1)
            if mark != '"':
                outline += mark * (min(depth, depth + NESTING.get(mark, 0)) <= 1)
                depth += NESTING.get(mark, 0)
            elif depth != 1:
                self._skip_string()
                outline += '""' * (depth < 1)
            elif outline.lstrip(BLANK).startswith("["):
                break
            elif not outline.rstrip().endswith(":"):
                key = self._skip_string()
                if found and key == field:
                    raise _BadLine(f"has {field!r} twice; keep one")
                outline += json.dumps(key)
            else:
                found |= key == field
                yield from (part for part in self._string() if key == field)
                outline += '""'
            if len(outline) > LONG_LINE:
                raise _not_json("too much of it lies outside strings")
        _value("[]" if outline.lstrip(BLANK).startswith("[") else outline, field)

    def _until_structure(self) -> tuple[str, str] | None:
        """What comes before the next quote or bracket, and that mark, which is empty at a part's end."""
        if self._at == len(self._held) and not self._refill():
            return None
        start, match = self._at, STRUCTURE.search(self._held, self._at)
        self._at = match.end() if match else len(self._held)
        return (self._held[start : match.start()], match[0]) if match else (self._held[start:], "")

    def _string(self) -> Iterator[str]:
        while match := CHARACTERS.match(self._held, self._at):
            yield str(_parse(f'"{match[0]}"'))
            self._at = match.end()
            if self._held.startswith('"', self._at):
                self._at += 1
                return
            if len(self._held) - self._at >= LONGEST_ESCAPE or not self._refill():
                raise _not_json("a string is cut off, or has a bad escape")

    def _skip_string(self) -> str:
        """Gives its start, which is all of any key that could be the field."""
        start = ""
        for part in self._string():
            start = (start + part)[:4096]
        return start

    def _refill(self) -> bool:
        part = next(self._parts, None)
        self._held, self._at = self._held[self._at :] + (part or ""), 0
        return part is not None
