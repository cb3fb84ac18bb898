"""Makes a prepared call, and decides whether it gets kernels of its own now, later or not at all."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from miopy.activation import as_activation, parameter_array
from miopy.api.request import describe
from miopy.api.weights import Weights, activation_buffers, scale_buffers
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.deferral import await_workers
from miopy.dispatch.demand import Demand, Serving
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import CallKey, Interim, PreparedCall
from miopy.driver_lines.writing import log_command
from miopy.runtime.progress import waiting
from miopy.search.candidates import check_fits

_warm_up: ContextVar["WarmUp | None"] = ContextVar("warm_up", default=None)


class WarmUp:
    """Every call within it that may be deferred is to get its own kernels."""

    def __init__(self) -> None:
        self.is_asking = True
        # What prepares again each call that was not settled.
        self.unsettled: dict[Hashable, Callable[[], object]] = {}

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Calls only tell the workers what to prepare. Even deterministic ones run on universal kernels."""
        token = _warm_up.set(self)
        try:
            yield
        finally:
            _warm_up.reset(token)

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Waits for the workers, and takes up what they bring. The caller has left its devices idle."""
        self.is_asking = False
        with self.asking():
            self._settle()
            yield
            self._settle()

    def _settle(self) -> None:
        await_workers()
        unsettled, self.unsettled = self.unsettled, {}
        for prepare in unsettled.values():
            prepare()


def is_warming_up() -> bool:
    return _warm_up.get() is not None


def goes_on(backend: ArrayBackend, interim: Interim) -> bool:
    """Counts a call that is not settled. False if it is time to look for a better kernel."""
    demand, job = interim.demand, interim.job
    if backend.is_capturing():
        if interim.call.is_deferred or demand.recurs:
            return not backend.engine.deferral.is_open_to(demand.problem) and job is None
        return True
    demand.count(interim.loss)
    if job is not None:
        scheduler = backend.engine.deferral.scheduler
        scheduler.last_use = time.monotonic()
        scheduler.lost += interim.loss
        if scheduler.turns.is_wanted:
            backend.stream.finish()
            scheduler.give_turn()
        if job.stage is not interim.stage:
            return False
    return demand.calls < interim.due and _warm_up.get() is None


def for_capture(backend: ArrayBackend, key: CallKey, interim: Interim, weights: Weights | None) -> PreparedCall:
    """A graph keeps its kernels for good, so it waits for the best, and asks at once for those that will follow."""
    engine, demand, call = backend.engine, interim.demand, interim.call
    deferral = engine.deferral
    with engine.choosing:
        for each in list(engine.calls.interim.values()):
            is_wanted = each.demand.last_call >= demand.last_call and (each.call.is_deferred or each.demand.recurs)
            if is_wanted and deferral.is_open_to(each.demand.problem):
                deferral.job(each.demand.problem, each.demand.limit)
        job = deferral.job(demand.problem, demand.limit)
        deferral.scheduler.wait()
        if job.report is None:
            return call
        with engine.runtime.beside_capture() as stream:
            executable = deferral.own(job).executable
            if key.workspace_bytes is not None and key.workspace_bytes < executable.workspace_bytes:
                return call
            resident = weights.resident(backend, call.problem, executable, stream) if weights else call.resident
        engine.calls.put(key, call := PreparedCall.of(call.problem, call.shape, executable, resident, call.is_deferred))
    return call


def made(
    backend: ArrayBackend,
    key: CallKey,
    given: CallKey,
    solver: Any,
    limit: int,
    weights: Weights | None,
    interim: Interim | None,
    may_defer: bool,
) -> PreparedCall:
    """`given` is the key as the caller spelled it. `interim` has served it so far, and has counted this call."""
    engine, old = backend.engine, interim and interim.call
    if weights is None:
        backend.refuse_if_capturing()
    problem, shape = (old.problem, old.shape) if old else describe(given)
    activation = as_activation(given.activation)
    parameter_array(activation, problem.result_channels, problem.activation_dtype)
    with waiting(lambda: f"preparing {problem}"), engine.choosing:
        if weights and (promised := weights.promised.get((engine, problem))):
            engine.calls.put(key, call := PreparedCall.of(problem, shape, *promised))
            return call
        backend.refuse_if_capturing()
        room = limit if key.workspace_bytes is None else min(key.workspace_bytes, limit)
        # A Convolution has told what it needs, so a workspace does not change its choice.
        demand = interim.demand if interim else engine.demand(problem, key.layer, limit if weights else room)
        if not interim:
            demand.count(0)
        is_first = weights is not None and weights.is_first_shape(problem)
        is_open = may_defer and solver is None and key.workspace_bytes is None
        serving, is_kept = _deferred(engine, demand) if is_open else (None, True)
        serving = serving or _undeferred(engine, demand, solver, room, is_first or (may_defer and bool(_warm_up.get())))
        if weights:
            resident = weights.resident(backend, problem, serving.executable)
        elif old:
            resident = old.resident
        else:
            resident = activation_buffers(backend, problem, activation) | scale_buffers(backend, problem, key.scale)
        call = PreparedCall.of(problem, shape, serving.executable, resident, serving.is_deferred)
        call = old if old and (old.executable, old.is_deferred) == (call.executable, call.is_deferred) else call
        if (warm_up := _warm_up.get()) and serving.is_deferred:
            warm_up.unsettled[engine, key] = partial(made, backend, key, given, solver, limit, weights, None, may_defer)
        if is_kept:
            engine.calls.put(key, call if serving.loss is None else Interim.of(call, demand, serving))
    return call


def _deferred(engine: Engine, demand: Demand) -> tuple[Serving | None, bool]:
    """And whether later calls may use it."""
    problem, limit, warm_up = demand.problem, demand.limit, _warm_up.get()
    if engine.executables.get((problem, None, limit)):
        return None, True
    check_fits(problem, engine.device)
    if problem.deterministic or engine.find_mode not in ("fast", "hybrid"):
        serving = engine.deferral.rehearsal(problem, limit) if warm_up and warm_up.is_asking else None
        return serving, serving is None
    serving = engine.deferral.serving(demand, is_warming_up=warm_up is not None)
    if serving and demand.calls == 1:
        log_command(problem)
        engine.deferral.scheduler.last_news = time.monotonic()
    return serving, True


def _undeferred(engine: Engine, demand: Demand, solver: Any, room: int, gets_its_own: bool) -> Serving:
    problem, limit = demand.problem, demand.limit
    if solver is None and not gets_its_own and not engine.executables.get((problem, None, limit)):
        # Without workers, a capture could not make up for a kernel that a recurring shape was denied.
        is_owed = demand.recurs and engine.device.launcher == "cuda" and not engine.deferral.is_open_to(problem)
        if not is_owed and not demand.has_paid(engine.finder.shapes.meet(problem), is_free_to_compile=False):
            shared = engine.dynamic_executable(problem, limit)
            if shared and shared.workspace_bytes <= room:
                return Serving.on_shared_kernels(shared)
    return Serving(engine.executable(problem, solver, limit))
