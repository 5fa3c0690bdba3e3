"""A file's bytes as a stream of text."""

import io
import re
from collections.abc import Iterator
from typing import IO

import chardet

from tuning_sdk.datasets.faults import MAX_ROW_CHARACTERS, ROW_TOO_LARGE, Faults

_BLOCK = 1 << 16
# Left to choose among all code pages, any detector takes a few Western words for Czech or Hebrew.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_UNDECODED = "[\udc80-\udcff]"
# What no Western language writes, and what other code pages or damaged UTF-8 look like in Windows-1252.
_GARBLED = (
    "[ÂÃ][\xa1-\xbf‚ƒ„†‡ˆ‰Š‹ŒŽ˜™š›œžŸ]|â€|ðŸ"  # UTF-8
    "|[À-ÖØ-öø-ÿ]{4}|(?<!\\w)ÿ"  # Cyrillic, Greek, Hebrew, Arabic and East Asian code pages
    "|[a-zà-ÿ][³¹¿¾][a-zà-ÿ]|[a-z]ì[a-z]{2}|ø[íì]|è[aáeíkn]s?[aáeíkn]?ý"  # Central European
    "|ý[þð]|ý[a-z]{1,2}ý|[üö][þ]"  # Turkish
)


def read_blocks(stream: IO[bytes], faults: Faults, *, newline: str | None) -> Iterator[str]:
    """Yield the text in blocks that end at the end of a line, unless the line is very long."""
    # Text in plain ASCII says nothing about the encoding, so the sample is the first block that is not.
    while (sample := stream.read(_BLOCK)) and sample.isascii() and b"\0" not in sample:
        pass
    sample += stream.readline(_BLOCK)
    stream.seek(0)
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"] or "utf-8"
    unreadable = re.compile(f"{_UNDECODED}|{_GARBLED}" if encoding == "cp1252" else _UNDECODED)
    text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
    line = 1
    try:
        while block := text.read(_BLOCK) + text.readline(_BLOCK):
            if not block.isascii() and (found := unreadable.search(block)):
                faults.stop(line + block.count("\n", 0, found.start()), _describe(block, found))
            yield block
            line += block.count("\n")
    except UnicodeError as error:
        faults.stop(line, f"from here on the file is not valid {encoding} ({error}). Save it as UTF-8")
    finally:
        if not stream.closed:
            text.detach()


def read_lines(stream: IO[bytes], faults: Faults) -> Iterator[str]:
    """Yield each line with its ending. Unicode's own line separators are content."""
    count, unfinished = 0, ""
    for block in read_blocks(stream, faults, newline=""):
        *lines, unfinished = io.StringIO(unfinished + block, newline="")
        yield from lines
        count += len(lines)
        if len(unfinished) > MAX_ROW_CHARACTERS:
            faults.stop(count + 1, ROW_TOO_LARGE)
    if unfinished:
        yield unfinished


def _describe(block: str, found: re.Match[str]) -> str:
    near = re.sub(_UNDECODED, "?", block[max(found.start() - 12, 0) : found.end() + 12])
    return (
        f"the bytes near {near!r} are damaged, or in an encoding other than UTF-8, UTF-16 and Windows-1252. "
        'Save the file as UTF-8 (in Excel, "CSV UTF-8")'
    )
