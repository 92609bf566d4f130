"""The page as one HTML file, whose Content-Security-Policy allows only its own script and style."""

import base64
import hashlib
from functools import cache
from importlib import resources
from pathlib import Path
from string import Template

from neurons.common.errors import UserError
from neurons.common.files import write_whole

SCRIPTS = "dom", "data", "plot", "lines", "grid", "charts", "overview", "miner", "app"


def render(content: str, live: bool = False) -> bytes:
    """Only a live page may fetch, and only from where it came."""
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in SCRIPTS)
    rules = [
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    ]
    if live:
        rules.append("connect-src 'self'")
    return (
        Template(_asset("page.html"))
        .substitute(
            policy="; ".join(rules),
            live=str(live).lower(),
            style=style,
            script=script,
            # Without a "<", no miner's words can end the element that holds them.
            content=content.replace("<", r"\u003c"),
        )
        .encode()
    )


def require_writable(out: Path) -> None:
    """Callers ask this first, since reading the records may take minutes."""
    try:
        nearest = next(path for path in (out, *out.parents) if path.exists())
        if nearest == out and not out.is_file():
            raise UserError(f"{out} is not a file; for --out, give a name such as report.html")
        if nearest != out and not nearest.is_dir():
            raise UserError(f"{nearest} is not a folder; choose another --out")
        if nearest == out and out.suffix == ".json":
            raise UserError(f"{out} may be a signed document, so it is left alone; choose another --out")
    except OSError as error:
        raise UserError(f"cannot use --out {out}: {error.strerror}") from error


def save(out: Path, content: str) -> None:
    try:
        write_whole(out, render(content))
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; choose another --out") from error


@cache
def _asset(name: str) -> str:
    return (resources.files("neurons.report") / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
