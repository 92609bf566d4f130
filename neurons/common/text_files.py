"""Turns a file's bytes into text. Corpora, run.toml and .env are all read through `open_text`."""

import codecs
import io

import chardet

SAMPLE_BYTES = 2**20  # The encoding is chosen from this much of a file's start.
# These differ from Windows-1252 in a few letters, so chardet takes text with few accents for any of them.
OTHER_LATIN_ENCODINGS = ("cp1250", "cp1254", "cp1257", "cp1258")


class NotText(Exception):
    """The file is binary."""


def open_text(
    stream: io.BufferedIOBase, encoding: str | None = None
) -> "io.TextIOWrapper[io.BufferedReader]":
    """The stream as text, in this encoding or else the detected one. Raises NotText.

    Every line ending becomes a newline, and bytes that cannot be decoded become U+FFFD.
    """
    buffered: io.BufferedReader = io.BufferedReader(stream, SAMPLE_BYTES)
    detected = _detect(buffered.peek())
    if detected is None:
        raise NotText
    name = codecs.lookup(encoding or detected).name
    return io.TextIOWrapper(buffered, "utf-8-sig" if name == "utf-8" else name, errors="replace")


def _detect(sample: bytes) -> str | None:
    # chardet reads some valid UTF-8 as something else: text that quotes an escape sequence or declares
    # another charset, and ASCII with its first accent beyond the sample.
    if _is_utf8_text(sample):
        return "utf-8"
    return chardet.detect(
        sample,
        max_bytes=SAMPLE_BYTES,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=OTHER_LATIN_ENCODINGS,
        prefer_superset=True,
    )["encoding"]


def _is_utf8_text(sample: bytes) -> bool:
    """UTF-16 and binary files can be valid UTF-8 too, but over 1% of their bytes are zero."""
    try:
        codecs.utf_8_decode(
            sample, "strict", len(sample) < SAMPLE_BYTES
        )  # A full sample may end mid-character.
    except UnicodeDecodeError:
        return False
    return sample.count(0) <= len(sample) / 100
