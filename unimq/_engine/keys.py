"""What dedup stores for a message: its keys, and the mark that tells a true copy from another body."""

import hashlib
import zlib

from unimq._model.address import Address
from unimq._model.roster import UNSCOPED
from unimq.dedup import ANY_BODY
from unimq.record import Record


def key_for(address: Address, record: Record, scope: str = UNSCOPED, *, by_body: bool = False) -> bytes:
    """`by_body` gives the key for a message whose ID belongs to another body."""
    # A replayed message that dies again is a new dead letter.
    source = f"{address.path} dead {record.failed_at}" if address.dead else address.path
    if scope:
        source += f" in {scope}"
    if by_body:
        source += f" body {mark_for(record)}"
    # 14 bytes in all fit Redis's smallest allocation for a key.
    return b"uq:" + hashlib.blake2b(f"{source}\n{record.id}".encode(), digest_size=11).digest()


def mark_for(record: Record) -> int:
    """A number, because Redis keeps one in less memory than a text."""
    checksum = zlib.crc32(record.body)
    if is_echo(record):
        checksum = zlib.crc32(record.echo.encode(), checksum)
    return (len(record.body) << 32 | checksum) + ANY_BODY + 1


def echo_for(handled: Record) -> str:
    """For what is published under the ID of a message that is being handled. A second run gives the same."""
    return handled.source and f"{handled.source} {mark_for(handled)}"


def is_echo(record: Record) -> bool:
    """Anywhere but in the source that it was handled in, it is an ordinary copy."""
    return bool(record.echo) and record.echo.rpartition(" ")[0] == record.source
