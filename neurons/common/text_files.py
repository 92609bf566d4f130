"""Turns a file's bytes into text. Corpora, run.toml and .env are all read through `open_text`."""

import codecs
import io

import chardet

SAMPLE_BYTES = 2**20  # The encoding is chosen from this much of a file's start.
NEAR_TIE = 0.75  # of the best guess's confidence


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
    # chardet reads some UTF-8 as something else: text with one bad byte, text that quotes an escape sequence
    # or declares another charset, and ASCII with its first accent beyond the sample.
    if _is_utf8_text(sample):
        return "utf-8"
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=SAMPLE_BYTES, encoding_era=era, prefer_superset=True
    )
    # Text with few accents fits several Latin encodings about as well, and then the commonest is likeliest.
    near = [each["encoding"] for each in guesses if each["confidence"] >= NEAR_TIE * guesses[0]["confidence"]]
    return "Windows-1252" if "Windows-1252" in near else guesses[0]["encoding"]


def _is_utf8_text(sample: bytes) -> bool:
    """Other encodings have more bad bytes than valid sequences. UTF-16 and binary files have many zeros."""
    text, length = codecs.utf_8_decode(sample, "ignore", len(sample) < SAMPLE_BYTES)
    bad_bytes = length - len(text.encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return bad_bytes <= beyond_ascii and sample.count(0) <= len(sample) / 100
