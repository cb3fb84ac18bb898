"""Lets processes share PoCL's cache on disk, and bounds it where it lies in a folder of miopy's."""

import contextlib
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

# Each takes about 150 KB.
_MOST_PROGRAMS = 1024
_LOCKS = 1024


def join(folder: Path) -> None:
    """PoCL reads a program's files for as long as it runs it. So each process holds a shared lock on the folder for
    life, and only one that finds itself alone removes the oldest programs.
    """
    if sys.platform == "win32":
        return
    import fcntl

    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _trim(folder)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextlib.contextmanager
def turn_for(text: str) -> Iterator[None]:
    """Keeps other processes from the files of this program. PoCL measures them and then copies them into a binary,
    and so crashes if they grow meanwhile.
    """
    with contextlib.ExitStack() as held:
        if sys.platform != "win32" and (cache := os.environ.get("POCL_CACHE_DIR")):
            import fcntl

            with contextlib.suppress(OSError):
                (folder := Path(cache, "locks")).mkdir(exist_ok=True)
                lock = held.enter_context((folder / str(zlib.crc32(text.encode()) % _LOCKS)).open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                held.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # Closing would leave it to a forked child.
        yield


def _trim(folder: Path) -> None:
    programs = list(folder.glob("??/*"))
    if len(programs) > _MOST_PROGRAMS:
        for program in sorted(programs, key=lambda path: path.stat().st_mtime)[: -_MOST_PROGRAMS * 3 // 4]:
            shutil.rmtree(program, ignore_errors=True)
    for leftover in folder.glob("tempfile*"):
        leftover.unlink()
