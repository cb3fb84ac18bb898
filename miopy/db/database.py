"""The find-db and the perf-db: one JSON file per record."""

import json
import logging
import re
from typing import TypeVar

from miopy.db.folder import Folder
from miopy.db.records import FORMAT, DeviceId, FindRecord, PerfRecord, Record, digest, problem_key
from miopy.device import Device
from miopy.problem import ConvProblem

R = TypeVar("R", bound=Record)

_log = logging.getLogger("miopy")


class Database:
    """Files are <kind>-db/<device>/<problem>/<what>-<driver>.json, so a new driver overwrites nothing."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # Records that could not be written still serve this process.
        self._unsaved: dict[str, bytes] = {}

    def find_record(self, problem: ConvProblem, device: Device, limit: int | None = None) -> FindRecord | None:
        name = _file_name("find", problem, DeviceId.of(device), device.driver, _ranking_label(limit))
        return self._read(name, FindRecord)

    def perf_record(self, problem: ConvProblem, device: Device, solver: str) -> PerfRecord | None:
        return self._read(_file_name("perf", problem, DeviceId.of(device), device.driver, solver), PerfRecord)

    def store(self, record: FindRecord | PerfRecord) -> None:
        name, content = file_name(record), record.model_dump_json(indent=1).encode()
        if _is_newer_format(self.folder.read(name)) or not self.folder.write(name, content):
            self._unsaved[name] = content
        else:
            self._unsaved.pop(name, None)

    def _read(self, name: str, kind: type[R]) -> R | None:
        content = self._unsaved.get(name) or self.folder.read(name)
        if content is None:
            return None
        try:
            record = kind.model_validate(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            _log.info("ignoring the unreadable record %s: %s", name, error)
            return None
        return record if isinstance(record, FindRecord | PerfRecord) and file_name(record) == name else None


def file_name(record: FindRecord | PerfRecord) -> str:
    label = _ranking_label(record.workspace_limit) if isinstance(record, FindRecord) else record.best.solver
    return _file_name(record.kind, record.problem, record.device, record.driver, label)


def _ranking_label(limit: int | None) -> str:
    return "ranking" if limit is None else f"limit{limit}"


def _file_name(kind: str, problem: ConvProblem, device: DeviceId, driver: str, label: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", device.name.lower()).strip("-")[:40]
    folder = f"{kind}-db/{readable}-{digest(device.model_dump())[:8]}/{problem_key(problem)}"
    return f"{folder}/{label}-{digest(driver)[:8]}.json"


def _is_newer_format(content: bytes | None) -> bool:
    try:
        return bool(json.loads(content or b"")["format"] > FORMAT)
    except (ValueError, TypeError, KeyError, RecursionError):
        return False
