"""Tokenises large amounts of text a word at a time, looking up the words that have been seen before.

BPE joins two neighbours only into a token of its vocabulary. So where no token has a space after a certain character,
text can be cut there without changing its ids.
"""

import re
import string
from array import array
from collections.abc import Collection, Iterable
from functools import cached_property

from tokenizers import Tokenizer, models

MIN_CHARACTERS = 1 << 17  # less text does not repay the scan of the vocabulary
_MAX_CACHED_WORDS = 300_000
_MAX_CACHED_CHARACTERS = 1 << 23
_PROBE = "It's 12345 or  67, (not 8).\n\n  x = [a , b]  \n1. Él dit \t\"no\" - 'tis so! "


class WordCache:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}  # by word; the ids are those of a space and the word
        self._characters = 0

    def encode(self, texts: Collection[str]) -> dict[str, "array[int]"]:
        """Return the ids of each text, as the tokenizer gives them."""
        if (self._ids or sum(map(len, texts)) >= MIN_CHARACTERS) and self._between_words:
            return self._encode_by_word(texts, self._between_words)
        return dict(zip(texts, self._encode_whole(texts), strict=True))

    def _encode_whole(self, texts: Iterable[str]) -> list["array[int]"]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [array("i", encoding.ids) for encoding in encodings]

    def _encode_by_word(self, texts: Collection[str], between: re.Pattern[str]) -> dict[str, "array[int]"]:
        if len(self._ids) > _MAX_CACHED_WORDS or self._characters > _MAX_CACHED_CHARACTERS:
            self._ids, self._characters = {}, 0
        words_by_text = list(map(between.split, texts))
        starts = [words.pop(0) for words in words_by_text]
        new = set[str]().union(*words_by_text).difference(self._ids)
        self._ids.update(zip(new, map(bytes, self._encode_whole(f" {word}" for word in new)), strict=True))
        self._characters += sum(map(len, new))
        distinct = set(starts)
        start_ids = dict(zip(distinct, self._encode_whole(distinct), strict=True))
        return {
            text: start_ids[start] + array("i", b"".join(map(self._ids.__getitem__, words)))
            for text, start, words in zip(texts, starts, words_by_text, strict=True)
        }

    @cached_property
    def _between_words(self) -> re.Pattern[str] | None:
        """The spaces at which text can be cut, if there are any."""
        if not isinstance(self._tokenizer.model, models.BPE):
            return None
        # Printable ASCII is spelled alike in every vocabulary. A space is "Ġ" or "▁", or itself in an added token.
        joining = set(re.findall("([!-~])[ Ġ▁]", "\n".join(self._tokenizer.get_vocab())))
        joining |= {token.content[-1] for token in self._tokenizer.get_added_tokens_decoder().values() if token.rstrip}
        if not (final := set(string.ascii_letters + string.digits + string.punctuation) - joining):
            return None
        between = re.compile(f" (?<=[{re.escape(''.join(sorted(final)))}] )")
        # Some normalizers put a space before every text, and so before every word.
        same = [self._encode_by_word([_PROBE], between)[_PROBE]] == self._encode_whole([_PROBE])
        return between if same else None
