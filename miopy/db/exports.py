"""An export: records in one JSON file, to be carried to another machine. Whatever is read here is untrusted."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ValidationError

from miopy.db import records
from miopy.db.records import FORMAT, AnyRecord, printable
from miopy.errors import BadParameterError

MOST_BYTES = 256 << 20


class Export(NamedTuple):
    records: list[AnyRecord]
    # How many are of a newer format, and were passed over.
    newer: int


def encoded(chosen: Iterable[AnyRecord]) -> bytes:
    """One record a line, so that exports compare well."""
    lines = ",\n".join(record.model_dump_json() for record in chosen)
    return f'{{"format": {FORMAT}, "kind": "export", "records": [\n{lines}\n]}}\n'.encode()


def decoded(content: bytes, name: str) -> Export:
    """Every record, checked. One that is wrong refuses the whole file."""
    if len(content) > MOST_BYTES:
        raise BadParameterError(f"{name} is larger than the limit of {MOST_BYTES} bytes")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadParameterError(f"{name} is not an export of miopy, or is cut short: {error}") from error
    if records.is_newer_format(fields):
        raise BadParameterError(f"{name} is in a newer format than {FORMAT}; upgrade miopy to import it")
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or not isinstance(fields.get("records"), list):
        raise BadParameterError(f"{name} is not an export of miopy; `miopy db export FILE` writes one")
    readable = [(place, each) for place, each in enumerate(fields["records"], 1) if not records.is_newer_format(each)]
    return Export([_parsed(each, place, name) for place, each in readable], len(fields["records"]) - len(readable))


def _parsed(fields: Any, place: int, name: str) -> AnyRecord:
    try:
        return records.parse(fields)
    except ValueError as error:
        reason = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc'][1:])) or 'the record'}: {first['msg']}"
        raise BadParameterError(f"{name}, record {place}: {printable(reason)}. Nothing was imported") from error
