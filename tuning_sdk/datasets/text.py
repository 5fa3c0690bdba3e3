"""A file's bytes as a stream of text."""

import io
import re
from collections.abc import Iterator
from typing import IO

import chardet

from tuning_sdk.datasets.faults import MAX_ROW_CHARACTERS, ROW_TOO_LARGE, Faults

_BLOCK = 1 << 16
_SCANNED = 1 << 28
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# A few words can't tell these apart for certain, so text that differs from Windows-1252's is refused.
_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5", "mac_roman", "cp850"),
)
_UNDECODED = "[\udc80-\udcff]"
# One damaged byte makes UTF-8 pass for Windows-1252, in which it then reads like this.
_DAMAGED_UTF8 = "[ÂÃ][\xa1-\xbf‚„†‡ˆ‰ŒŸœ]|â€|ðŸ|(?<!\\w)ÿ"


def read_blocks(stream: IO[bytes], faults: Faults, *, newline: str | None) -> Iterator[str]:
    """Yield the text in blocks that end at the end of a line, unless it is over the limit on a row."""
    sample = _sample(stream)
    encoding = chardet.detect(sample, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False)["encoding"]
    if encoding not in _UNICODE:  # as UTF-8, what is refused fails at the right line
        western = encoding and sample.decode(encoding, "replace") == sample.decode("cp1252", "replace")
        encoding = "cp1252" if western else "utf-8"
    unreadable = re.compile(f"{_UNDECODED}|{_DAMAGED_UTF8}" if encoding == "cp1252" else _UNDECODED)
    text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
    line = 1
    try:
        while block := text.read(_BLOCK) + text.readline(MAX_ROW_CHARACTERS + 1):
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
    count = 0
    for block in read_blocks(stream, faults, newline=""):
        lines = io.StringIO(block, newline="").readlines()
        count += len(lines)
        if len(lines[-1]) > MAX_ROW_CHARACTERS:
            faults.stop(count, ROW_TOO_LARGE)
        yield from lines


def _sample(stream: IO[bytes]) -> bytes:
    """Plain ASCII says nothing about the encoding, so the sample is the first block that is not."""
    while (sample := stream.read(_BLOCK)) and sample.isascii() and b"\0" not in sample and stream.tell() < _SCANNED:
        pass
    sample += stream.readline(_BLOCK)
    stream.seek(0)
    return sample


def _describe(block: str, found: re.Match[str]) -> str:
    near = re.sub(_UNDECODED, "?", block[max(found.start() - 12, 0) : found.end() + 12])
    return (
        f"the bytes near {near!r} are damaged, or in an encoding other than UTF-8, UTF-16 and Windows-1252. "
        'Save the file as UTF-8 (in Excel, "CSV UTF-8")'
    )
