"""What was left out of a corpus or changed in it, so that none of that happens silently."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from gauntlet.schema import Count, Frozen


class Note(StrEnum):
    HIDDEN = "hidden"
    NOT_A_FILE = "not_a_file"
    GIVEN_TWICE = "given_twice"
    NOT_TEXT = "not_text"
    EMPTY_FILE = "empty_file"
    EMPTY_DOCUMENT = "empty_document"
    WINDOWS_1252 = "windows_1252"
    UNREADABLE = "unreadable"


SKIPPED_FILES = (Note.HIDDEN, Note.NOT_A_FILE, Note.GIVEN_TWICE, Note.NOT_TEXT, Note.EMPTY_FILE)
WORDS = {
    Note.HIDDEN: "Skipped hidden files and folders",
    Note.NOT_A_FILE: "Skipped linked folders, broken links, pipes and devices",
    Note.GIVEN_TWICE: "Skipped files that were already among the inputs",
    Note.NOT_TEXT: "Skipped binary files (also zip, tar, xz, bzip2, and UTF-16 without a byte order mark)",
    Note.EMPTY_FILE: "Skipped empty files",
    Note.EMPTY_DOCUMENT: "Skipped null or blank documents",
    Note.WINDOWS_1252: "Files that are not UTF-8, read as Windows-1252",
    Note.UNREADABLE: "Unreadable characters, kept as U+FFFD",
}


class Remark(NamedTuple):
    note: Note
    place: str
    times: int = 1


class Noted(Frozen):
    count: Count
    first: str  # where


def noted(notes: Mapping[Note, Noted], remarks: Iterable[Remark]) -> dict[Note, Noted]:
    result = dict(notes)
    for note, place, times in remarks:
        before = result.get(note) or Noted(count=0, first=place)
        result[note] = Noted(count=before.count + times, first=before.first)
    return result


def describe(notes: Mapping[Note, Noted]) -> list[str]:
    return [f"{WORDS[n]}: {notes[n].count:,}, starting at {notes[n].first}" for n in Note if n in notes]
