"""The one exception for problems that the user can mend."""

import errno

_REMEDIES = {
    errno.ENOENT: "check the path",
    errno.ENOSPC: "free some space, or write elsewhere",
    errno.EDQUOT: "free some space, or write elsewhere",
    errno.EROFS: "write elsewhere",
    errno.EACCES: "check its permissions",
    errno.EEXIST: "name a folder, not a file",
    errno.ENOTDIR: "name a folder, not a file",
}


class CrispsegError(Exception):
    """Bad input or a missing resource. The message is one line: the cause, then the remedy."""


def explained(error: OSError) -> str:
    """The system's reason, with the remedy if it has a usual one."""
    reason, remedy = error.strerror or str(error), _REMEDIES.get(error.errno or 0)
    return f"{reason}; {remedy}" if remedy else reason


def one_line(text: str) -> str:
    """Spell out line breaks and terminal controls, which a label file could put in a name."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
