"""A file's text as UTF-8, however it was saved: gzipped, in UTF-16, or with a byte order mark."""

import codecs
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from isal import isal_zlib

from llmprof.analyzers.readers import limits
from llmprof.errors import Refusal

CHUNK_BYTES = 2**18  # small enough that a chunk and its events stay in the CPU's cache
GZIP_MAGIC = b"\x1f\x8b"


class CutOff(Exception):
    """The bytes stop early. The message says how."""


def head_of_text(path: Path, size: int) -> bytes:
    """The first `size` bytes, unzipped, or as many as there are."""
    head = b""
    try:
        for chunk in text_chunks(path, size):
            head += chunk
            if len(head) >= size:
                break
    except CutOff:
        if not head:
            raise
    return head[:size]


def text_chunks(path: Path, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    """The file's text as UTF-8, unzipped. Raises CutOff after the last byte that can be had."""
    chunks = _byte_chunks(path, size)
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from map(str.encode, codecs.iterdecode(chain([first], chunks), "utf-16", "replace"))
    else:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from chunks


def _byte_chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == GZIP_MAGIC
        file.seek(0)
        blocks = iter(lambda: file.read(size // 8 if zipped else size), b"")
        total = 0
        for chunk in _unzip(blocks, size) if zipped else blocks:
            total += len(chunk)
            if total > limits.MAX_JSON_BYTES:
                raise Refusal(f"it holds more than the limit of {limits.MAX_JSON_BYTES:,} bytes of JSON")
            if total > max(limits.GZIP_RATIO_GRACE_BYTES, limits.MAX_GZIP_RATIO * file.tell()):
                raise Refusal(f"it unzips to more than the limit of {limits.MAX_GZIP_RATIO} times its size")
            yield chunk


def _unzip(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Unlike gzip.open, this hands over every byte that precedes a cut."""
    stream = isal_zlib.decompressobj(wbits=31)
    for block in blocks:
        while True:
            if stream.eof:
                if not block:
                    break
                if block[0] != GZIP_MAGIC[0]:  # padding, which gzip itself ignores
                    return
                stream = isal_zlib.decompressobj(wbits=31)  # the next member
            try:
                chunk = stream.decompress(block, size)
            except isal_zlib.error as error:  # type: ignore[misc]
                raise CutOff(f"the gzip data is damaged ({error})") from None
            if chunk:
                yield chunk
            block = stream.unused_data if stream.eof else stream.unconsumed_tail
            if not block and len(chunk) < size:
                break
    if not stream.eof:
        raise CutOff("the gzip stream ends early")
