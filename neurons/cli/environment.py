"""The .env file."""

import io
import os
from collections.abc import Collection
from pathlib import Path

from dotenv.parser import parse_stream

from neurons.common.config_files import read_small, unknown
from neurons.common.errors import UserError

DEFAULT = Path(".env")


def load(named: Path | None, variables: Collection[str]) -> None:
    """A file that is named overrides the environment. The default one only fills gaps in it."""
    if named is None and not DEFAULT.is_file():
        return
    path, values = named or DEFAULT, {}
    for line in parse_stream(io.StringIO(read_small(path))):
        # The line is not quoted, since it may hold a secret. Nor is anything expanded: a secret may hold $.
        if line.error or (line.key and (line.value is None or "\0" in line.key + line.value)):
            blanks = line.original.string.removesuffix(line.original.string.lstrip()).count("\n")
            raise UserError(f"{path}, line {line.original.line + blanks}: write NAME=value")
        if line.key and line.value is not None:
            # Only our own names are folded: to other programs, http_proxy is not HTTP_PROXY.
            key = line.key.upper() if line.key.upper() in variables else line.key
            if key.upper().startswith("GAUNTLET") and key not in variables:
                raise unknown(str(path), key, sorted(variables))
            values[key] = line.value
    for key, value in values.items():
        if named or not os.environ.get(key):
            _set(path, key, value)


def _set(path: Path, key: str, value: str) -> None:
    try:
        os.environ[key] = value
    except UnicodeEncodeError as error:
        raise UserError(
            f"{path}: {key!a} has a letter that this locale ({error.encoding}) lacks; set PYTHONUTF8=1"
        ) from None
