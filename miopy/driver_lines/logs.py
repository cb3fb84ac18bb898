"""Finds the driver lines in a log or a shell script."""

import re
from collections.abc import Iterable, Iterator

from miopy.driver_lines.flags import BY_SPELLING
from miopy.errors import BadParameterError

_PROGRAM = r"(?:MIOpenDriver|miopy)[\w.-]{0,20}|\$\{?\w{1,40}\}?"
_COMMAND = re.compile(rf"""(?:^|(?:{_PROGRAM})["']?\s+)(conv[a-z0-9]*)(?=\s|$)""", re.IGNORECASE)
_STARTS_COMMAND = re.compile(rf"""^conv|(?:{_PROGRAM})["']?\s""", re.IGNORECASE)
# Any dash counts, so that a line which a word processor has spoilt is reported, not passed over.
_FLAG = re.compile(r"""\s["']?[-\u2010-\u2015\u2212]{1,2}[A-Za-z_!@#$%^&\\]""")
# As sh, PowerShell and cmd write it.
_CONTINUED = re.compile(r"(\\|\s[`^])$")
_WORD = re.compile(r""""[^"]*"|'[^']*'|;|[^\s;]+""")
_ENDS_COMMAND = re.compile(r"[#;|&]|[\d*]?>")


def joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Numbered and stripped lines, with each command's continuations joined to it."""
    first = 0
    parts: list[str] = []
    for number, line in lines:
        if not parts:
            first = number
        if line.endswith(("\\", "`", "^")) and _CONTINUED.search(line) and (parts or _STARTS_COMMAND.search(line)):
            parts.append(line[:-1])
        else:
            yield first, " ".join([*parts, line])
            parts = []
    if parts:
        yield first, " ".join(parts)


def commands_in(line: str) -> list[tuple[str, str]]:
    """Each convolution command on the line, with the text that follows it."""
    if "conv" not in line.lower():
        return []
    found = list(_COMMAND.finditer(line))
    commands = []
    for match, end in zip(found, [*(each.start() for each in found[1:]), None], strict=False):
        rest = line[match.end() : end]
        # Prose may mention a command too. Without the program's name, only a flag straight after it tells.
        if (_FLAG.search(rest) or not rest) if match.start(1) else _FLAG.match(" " + rest.lstrip()):
            commands.append((match[1], rest))
    return commands


def words_of(text: str) -> list[str]:
    """A command's flags and values, without the shell's quotes, comments and redirections."""
    words = []
    for word in _WORD.findall(text):
        if _ENDS_COMMAND.match(word):
            break
        if word.strip(","):
            words.append(word.rstrip(",").strip("\"'").replace("\\", ""))
    return words


def refuse_if_wrapped(line: str) -> None:
    """For the line after a command: flags there were cut off it, and would silently take their defaults."""
    if line.split(None, 1)[0] in BY_SPELLING:
        raise BadParameterError(
            "it looks like the rest of the command before it; join the two, or end that one with a backslash"
        )
