"""Reading ActiveMQ's frames. stomp.py's parser alone would take half of a consumer's time."""

import re

_FRAME_START = re.compile(rb"[\r\n]*")
_COMMANDS = (b"MESSAGE\n", b"RECEIPT\n", b"ERROR\n", b"CONNECTED\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:(\d{1,12})\n")
#: A JMS TextMessage comes with no length and may hold NUL, so only what follows a NUL shows the end.
_TEXT_END = re.compile(rb"\0(?:[\r\n]+\Z|[\r\n]*(?:%b))" % b"|".join(_COMMANDS))
#: ActiveMQ's own default bound on a frame.
_LARGEST_FRAME = 101 * 1024 * 1024
_ESCAPE = re.compile(r"\\[cnr\\]")
_ESCAPED = {"\\c": ":", "\\n": "\n", "\\r": "\r", "\\\\": "\\"}


class NotStomp(Exception):
    pass


def split_frames(buffer: bytearray) -> list[bytes]:
    """Take the whole frames off the front of `buffer`."""
    frames = []
    start = 0
    while True:
        start = _FRAME_START.match(buffer, start).end()  # type: ignore[union-attr]
        if not buffer.startswith(_COMMANDS, start):
            if any(command.startswith(buffer[start : start + 10]) for command in _COMMANDS):
                break
            raise NotStomp
        if (head_end := buffer.find(b"\n\n", start)) < 0:
            break
        if length := _CONTENT_LENGTH.search(buffer, start, head_end + 1):
            end = head_end + 2 + int(length[1])
            if end < len(buffer) and buffer[end]:
                raise NotStomp
        elif buffer.startswith(b"MESSAGE", start):
            end = found.start() if (found := _TEXT_END.search(buffer, head_end)) else -1
        else:
            end = buffer.find(b"\0", head_end)
        if not 0 <= end < len(buffer):
            break
        frames.append(bytes(buffer[start:end]))
        start = end + 1
    del buffer[:start]
    if len(buffer) > _LARGEST_FRAME:
        raise NotStomp
    return frames


def parse(frame: bytes) -> tuple[str, dict[str, str], bytes]:
    """The command, the headers and the body. Of two headers with one name, the first counts."""
    head, _, body = frame.partition(b"\n\n")
    command, *lines = head.decode(errors="replace").split("\n")
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if "\\" in line:
            name, value = _ESCAPE.sub(_unescape, name), _ESCAPE.sub(_unescape, value)
        if name and colon:
            headers.setdefault(name, value)
    return command, headers, body


def _unescape(escape: re.Match[str]) -> str:
    return _ESCAPED[escape[0]]
