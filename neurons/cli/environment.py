"""Reading a .env file into the environment."""

import io
import os
from collections.abc import Collection
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from neurons.common.config_files import read_small, unknown
from neurons.common.errors import UserError

DEFAULT = Path(".env")


def load(named: Path | None, variables: Collection[str]) -> None:
    """A file that is named overrides the environment. The default one only fills gaps in it."""
    if named is None and not DEFAULT.is_file():
        return
    path = named or DEFAULT
    text = read_small(path)
    _require_assignments(path, text)
    # Nothing is expanded, since a secret may hold a $.
    for written, value in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
        # Only our own names may be in any case: to other programs, http_proxy is not HTTP_PROXY.
        name = written.upper() if written.upper() in variables else written
        if name.upper().startswith("GAUNTLET") and name not in variables:
            raise unknown(str(path), name, sorted(variables))
        if named or not os.environ.get(name):
            try:
                os.environ[name] = value or ""
            except UnicodeEncodeError as error:
                raise UserError(
                    f"{path}: {name!a} has a letter that this locale ({error.encoding}) lacks; "
                    "set PYTHONUTF8=1"
                ) from None


def _require_assignments(path: Path, text: str) -> None:
    """`dotenv_values` would skip a bad line. The message does not quote it, since it may hold a secret."""
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and (line.value is None or "\0" in line.key + line.value)):
            source = line.original.string
            blank_lines = source.removesuffix(source.lstrip()).count("\n")
            raise UserError(f"{path}, line {line.original.line + blank_lines}: write NAME=value")
