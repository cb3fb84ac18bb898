"""`miopy db export`, `import` and `compile`, which carry records to another machine and ready them there."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from miopy.api.handle import Handle
from miopy.cli import db_output, output
from miopy.cli.db_lookup import (
    DeviceFilter,
    finder_of,
    names_problems,
    of_device,
    open_database,
    problems_of,
    this_machine,
    unwritten,
)
from miopy.cli.selection import Json, Launcher, Selection, with_selection
from miopy.db import exports
from miopy.db.binaries import FOLDER
from miopy.db.folder import home_paths, write_whole
from miopy.db.records import AnyRecord, DeviceId
from miopy.device import Device
from miopy.errors import BadParameterError, DeviceError, MiopyError, NotFoundError
from miopy.problem import ConvProblem
from miopy.search import maintenance
from miopy.search.find.finder import Finder, Progress
from miopy.search.maintenance import Machine


def export(
    file: Annotated[str, Argument(help="The JSON file to write; - is stdout.")] = "-",
    device: DeviceFilter = None,
    as_json: Json = False,
) -> None:
    """Write the rankings, tuned configs and pins to one file, for `miopy db import` on another machine."""
    stored = of_device(open_database().records(), device)
    content, path = exports.encoded(stored), Path(file)
    if file == "-":
        output.write_bytes(content)
        return
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
        else:
            write_whole(path.resolve(), content)
    except OSError as error:
        raise BadParameterError(f"cannot write the export {file} ({error.strerror})") from error
    text = f"Exported {db_output.count(len(stored), 'record')} to {file}"
    db_output.print_summary({"records": len(stored), "file": file}, text, as_json)


@output.in_bulk()
def import_(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files from `miopy db export`; - is stdin.")],
    as_json: Json = False,
) -> None:
    """Merge exports into the databases. Each solver keeps its faster record, and your pins stay.

    Records for other devices are stored too, with a note. `miopy db compile` fails if none serves this one.
    """
    read = [exports.decoded(_content(file), file) for file in files]
    offered, database = [record for each in read for record in each.records], open_database()
    newer = sum(each.newer for each in read)
    if not offered and not newer:
        cause = "`miopy db export` found none in its home, or none for its --device"
        raise NotFoundError(f"nothing was imported: there are no records in {', '.join(files)}; {cause}")
    thorough, machine = this_machine(), this_machine(len(offered))
    counts = Counter(database.merge(record, thorough.fits, machine.fits) for record in offered)
    if counts["unsaved"]:
        raise unwritten(database, counts["unsaved"])
    summary = {name: counts[name] for name in ("added", "improved", "kept", "unfit")}
    text = f"Read {db_output.count(len(offered), 'record')}: " + ", ".join(f"{n} {name}" for name, n in summary.items())
    db_output.print_summary({**summary, "newer_format": newer}, text, as_json)
    if newer:
        output.print_note(f"{db_output.count(newer, 'record')} of a newer format: passed over")
    standings = [(record, machine.standing(record)) for record in offered]
    for reason in _why_idle(standings, machine.devices):
        output.print_note(reason)
    if all(standing != maintenance.CURRENT for _, standing in standings):
        output.print_note("none of them serves this machine, so `miopy db compile` and frozen mode will gain nothing")


@with_selection
def compile_(selection: Selection, launcher: Launcher = "opencl") -> None:
    """Build the kernels of every record for this device, so that no call has to. Nothing is timed.

    Give an ID, a workload, or --x and --w to build for those problems instead, with or without a record.
    Fails if it readies nothing.
    """
    handle = Handle(selection.device, find_mode="fast")
    finder = finder_of(handle, launcher)
    with output.progress_bar() as progress:
        if names_problems(selection):
            problems = problems_of(selection)
            for place, problem in enumerate(problems):
                progress(str(problem), place / len(problems))
                maintenance.compile_problem(finder, problem)
        else:
            problems = _compile_records(handle, finder, progress)
    if lost := finder.compiler.lost():
        raise MiopyError(
            f"{db_output.count(lost, 'kernel')} could not be kept in {home_paths(None)[1] / FOLDER}; "
            "it must be writable, and MIOPY_CACHE_MIB large enough"
        )
    summary = {"problems": len(set(problems)), "compiles": handle.stats.compiles}
    text = f"Compiled {db_output.count(summary['compiles'], 'kernel')} for {handle.device.name}; "
    db_output.print_summary(
        summary, f"{text}{db_output.count(summary['problems'], 'problem')} ready", selection.as_json
    )


def _compile_records(handle: Handle, finder: Finder, progress: Progress) -> list[ConvProblem]:
    """The problems that are now ready."""
    machine, database, finders = Machine([replace(finder.device, launcher="opencl")]), finder.database, [finder]
    stored = maintenance.mended(database, machine)
    standings = [(record, machine.standing(record)) for record in stored]
    current = [record for record, standing in standings if standing == maintenance.CURRENT]
    reasons, problems = _why_idle(standings, [finder.device]), []
    if finder.device.launcher != "cuda" and any(each.device.launcher == "cuda" for each in current):
        try:
            finders.append(finder_of(handle, "cuda"))
        except DeviceError as error:
            reasons.append(f"the records for CUDA tensors are passed over: {error}")
    for place, record in enumerate(current):
        progress(str(record.problem), place / len(current))
        problems += [record.problem for each in finders if maintenance.compile_record(each, record)]
    if passed := len(current) - len(problems):
        reasons.append(f"{db_output.count(passed, 'record')} for another launcher, or more than the device can run")
    if not problems:
        empty = f"{database.folder.path} holds no records; `miopy db import`, `miopy find` and `miopy tune` make them"
        raise NotFoundError(f"nothing is ready for {finder.device.name}: {'; '.join(reasons) or empty}")
    for reason in reasons:
        output.print_note(reason)
    return problems


def _why_idle(standings: Sequence[tuple[AnyRecord, str]], devices: Sequence[Device]) -> list[str]:
    """Why some records do not serve, with what differs."""
    here = " and ".join(dict.fromkeys(DeviceId.of(device).text for device in devices))
    drivers = " and ".join(dict.fromkeys(device.driver for device in devices))

    def reason(record: AnyRecord, standing: str) -> str:
        if standing == maintenance.OTHER_DEVICE:
            return f"for {record.device.text}, a device that this machine lacks or is not using; it uses {here}"
        if standing == maintenance.OTHER_DRIVER:
            return f"timed under another driver, {record.driver} and not {drivers}, and will only seed searches"
        return "no longer fitting today's solvers, and will only seed searches"

    counts = Counter(reason(*each) for each in standings if each[1] != maintenance.CURRENT)
    return [f"{db_output.count(number, 'record')} {text}" for text, number in counts.items()]


def _content(file: str) -> bytes:
    try:
        if file == "-":
            return sys.stdin.buffer.read(exports.MOST_BYTES + 1)
        with Path(file).open("rb") as opened:
            return opened.read(exports.MOST_BYTES + 1)
    except OSError as error:
        raise BadParameterError(f"cannot read the export {file} ({error.strerror})") from error
