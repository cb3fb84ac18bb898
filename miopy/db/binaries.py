"""Compiled kernels, keyed by all that the compiler was given."""

import hashlib

from miopy.db.folder import Folder
from miopy.device import Device
from miopy.kernels import Source

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def binary_key(source: Source, device: Device) -> str:
    # Intel's runtime names a CPU by its family alone, so the vector width stands for the instruction set.
    identity = (
        device.platform,
        device.name,
        device.driver,
        device.vector_width,
        source.max_registers,
        source.text,
    )
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:40]


class BinaryStore:
    """Each file is a checksum and then the binary: a truncated binary would kill the process in PoCL."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        content = self._folder.read(f"kernels/{key}.bin") or b""
        checksum, binary = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return binary if checksum == hashlib.sha256(binary).digest() else None

    def put(self, key: str, binary: bytes) -> None:
        self._folder.write(f"kernels/{key}.bin", hashlib.sha256(binary).digest() + binary)
