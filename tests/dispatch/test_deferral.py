"""Calls that would sooner not wait: what they run meanwhile, and what the workers bring."""

import os
import signal
import sys
import time
import types

import numpy as np
import psutil
import pytest

import miopy
from miopy.api.running import prepared
from miopy.db.records import ChoiceRecord, Setting
from miopy.dispatch.arrays.host import HostBackend
from miopy.dispatch.deferral import await_workers
from miopy.dispatch.prepared import CallKey, Options
from miopy.extras import Extras
from miopy.problem import extras_of
from miopy.search.background import crew, scheduler, turns
from miopy.search.background.jobs import Stage
from miopy.solvers import registry, universal
from tests.helpers.support import assert_within_bound, disguised, python, random_array
from tests.helpers.toys import Toy

W = random_array((3, 2, 3), seed=1)


@pytest.fixture(autouse=True)
def one_worker_on_request(monkeypatch, only, tmp_path):
    """It starts only when a test waits for it, and has one solver to compile."""
    monkeypatch.setenv("MIOPY_WORKERS", "1")
    monkeypatch.setattr("miopy.runtime.compiler.STAMP", str(tmp_path))  # No other test's notes count.
    monkeypatch.setattr(scheduler, "_HEAD_START_SECONDS", 1e9)
    monkeypatch.setattr(scheduler, "_LONGEST_HEAD_START_SECONDS", 1e9)
    only(registry.solvers()["DirectGeneral"])
    yield
    for each in list(miopy.dispatch.deferral._schedulers):
        each.close()
    await_workers()


def convolve(handle, width=20, may_defer=True, w=W, **options):
    """Checks the result. Gives the solver that ran, None for a universal kernel, and whether the call is settled."""
    x = random_array((1, w.shape[1], width))
    key = CallKey("forward", (x.shape, x.dtype), (w.shape, w.dtype), None, None, None, None, None, Options(**options))
    call = prepared(handle._host, key, handle.workspace_limit, may_defer=may_defer)
    assert_within_bound(call.problem, {"x": x, "w": w}, handle._host.run(call, {"x": x, "w": w}, None, None))
    return call.executable.solver, handle._engine.calls.settled.get(key) is call


def scheduler_of(handle):
    return handle._engine.deferral.scheduler


def rankings(handle):
    return [record for record in handle._database.records() if record.kind == "find"]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return outcome


def start_unasked(monkeypatch):
    monkeypatch.setattr(scheduler, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_WORTHWHILE_SECONDS", 0)


PROVISIONAL, OWN = (None, False), ("DirectGeneral", True)


def test_one_kernel_answers_at_once_and_a_later_process_starts_on_the_best(handles, monkeypatch):
    handle = handles()
    assert [convolve(handle, width) for width in (20, 21, 22)] == [PROVISIONAL] * 3
    assert handle.stats.compiles <= 1
    assert [job.problem.x_shape[-1] for job in scheduler_of(handle).pending] == [20]
    await_workers()
    assert (convolve(handle), convolve(handle, 21)) == (OWN, PROVISIONAL)
    assert [record.problem.x_shape[-1] for record in rankings(handle)] == [20]

    with monkeypatch.context() as patch:
        patch.setattr(type(registry.solvers()["DirectGeneral"]), "plan", lambda *_: pytest.fail("it planned"))
        assert convolve(later := handles()) == OWN
    assert (later.stats.compiles, later.stats.benchmarks, later.stats.find_db_hits) == (0, 0, 1)
    assert not scheduler_of(later).pending


def test_a_pin_is_followed_from_the_first_call(handles):
    handle, problem = handles(), miopy.ConvProblem(x_shape=(1, 2, 20), w_shape=W.shape)
    choice = Setting(solver="DirectGeneral", version=registry.solvers()["DirectGeneral"].version, config={})
    handle._database.store(ChoiceRecord.of(problem, handle.device, kind="pin", choice=choice))
    assert convolve(handle) == OWN


def test_a_plain_call_is_timed_even_after_a_deferred_one(handles):
    assert convolve(handle := handles()) == PROVISIONAL
    assert convolve(handle, may_defer=False) == OWN
    assert len(rankings(handle)) == 1


def test_what_was_promised_its_own_kernel_gets_it_and_starts_no_process(handles, only, monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "submit", lambda *_: pytest.fail("it asked a worker"))
    assert convolve(handles(), deterministic=True) == OWN
    with pytest.raises(miopy.NotFoundError):
        convolve(handles(find_mode="frozen"))
    assert convolve(handles(find_mode="normal")) == convolve(handles(find_mode="frozen")) == OWN
    only(Toy("PlugIn"))
    assert convolve(handles(), w=np.ones((1, 1, 1), np.float32)) == ("PlugIn", True)


def test_a_problem_that_no_universal_kernel_takes_need_not_wait_either(handles):
    handle = handles()
    assert [convolve(handle, width, padding=2, padding_mode="reflect") for width in (20, 33)] == [PROVISIONAL] * 2
    assert handle.stats.compiles <= 1


def test_extras_hold_on_the_universal_kernel_and_reach_the_workers(handles):
    handle, x = handles(), random_array((1, 2, 20))
    extras = Extras(input_activation=miopy.Activation("relu"), factor=0.5)
    key = CallKey("forward", (x.shape, x.dtype), (W.shape, W.dtype), *[None] * 5, Options(), extras=extras)
    for solver in (None, "DirectGeneral"):
        call = prepared(handle._host, key, 0, may_defer=True)
        assert call.executable.solver == solver
        result = handle._host.run(call, {"x": x, "w": W}, None, None)
        assert_within_bound(call.problem, {"x": x, "w": W}, result)
        assert extras_of(call.problem) == extras
        await_workers()


def test_a_universal_kernel_that_a_driver_gets_wrong_serves_nothing(handles, monkeypatch):
    plan = universal.Universal.plan
    monkeypatch.setattr(universal.Universal, "plan", lambda it, p, *rest: plan(it, p.replace(bias=False), *rest))
    with pytest.warns(miopy.MiopyWarning, match="universal kernel is left out"):
        assert convolve(handles()) == OWN


def test_a_killed_worker_costs_nothing_and_a_busy_caller_is_not_timed(handles, monkeypatch):
    start_unasked(monkeypatch)
    monkeypatch.setattr(turns.Activity, "idle_seconds", lambda _: 0)
    handle = handles()
    if not handle.device.is_cpu:
        pytest.skip("a GPU's caller gives turns")
    convolve(handle)
    (job,), slots = scheduler_of(handle).pending, scheduler_of(handle)._crew.slots
    os.kill(eventually(slots.copy)[0].worker._process.pid, signal.SIGKILL)
    eventually(lambda: job.stage is Stage.UNTIMED)
    assert convolve(handle) == OWN
    assert not rankings(handle)
    # The first race finds the caller busy again by its end.
    races, receive = [], scheduler.Scheduler._receive

    def disturbed_once(self, slot, reply):
        if slot.doing == "race":
            races.append(len(rankings(handle)))
            slot.is_disturbed = len(races) == 1
        receive(self, slot, reply)

    monkeypatch.setattr(scheduler.Scheduler, "_receive", disturbed_once)
    monkeypatch.setattr(turns.Activity, "idle_seconds", lambda _: 1e9)
    eventually(lambda: job.stage is Stage.DONE)
    assert (races, len(rankings(handle))) == ([0, 0], 1)


def test_a_busy_cpu_gets_a_worker_only_once_its_calls_have_lost_enough(handles, monkeypatch):
    monkeypatch.setattr(scheduler, "_HEAD_START_SECONDS", 0)
    monkeypatch.setattr(turns.Activity, "idle_seconds", lambda _: 0)
    monkeypatch.setattr("miopy.dispatch.deferral._HOST_SECONDS", scheduler._WORTHWHILE_SECONDS)
    handle = handles(find_mode="fast")
    if not handle.device.is_cpu:
        pytest.skip("a GPU's workers cost the caller nothing")
    assert convolve(handle) == PROVISIONAL
    time.sleep(0.5)
    assert not scheduler_of(handle)._crew.slots
    convolve(handle)
    eventually(lambda: not scheduler_of(handle).pending)
    assert convolve(handle) == OWN


def test_on_a_gpu_a_busy_caller_pauses_for_the_race(handles, monkeypatch):
    start_unasked(monkeypatch)
    monkeypatch.setattr(turns.Activity, "idle_seconds", lambda _: 0)
    monkeypatch.setattr(turns, "LONGEST_TURN_SECONDS", 100)
    handle = disguised(handles(), kind="gpu", vector_width=1, compute_units=8)
    convolve(handle)
    scheduler_of(handle).last_news = 0
    eventually(lambda: convolve(handle) == OWN)
    assert len(rankings(handle)) == 1


def test_turns_follow_closely_after_a_lull_and_then_keep_to_their_share(monkeypatch):
    now, given, pauses = 100.0, turns.Turns(), []
    monkeypatch.setattr(turns, "time", types.SimpleNamespace(monotonic=lambda: now))
    while now < 160:
        now += 0.05
        if given.is_due:
            given.begin()
            pauses.append(now := now + 0.1)
            given.end()
    assert pauses[5] - pauses[0] == pytest.approx(5 * 0.15)
    assert len(pauses) * 0.1 == pytest.approx(60 / 3, abs=1)


def test_where_no_worker_can_start_calls_wait_for_their_kernels(handles, monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", "false")
    assert convolve(handle := handles(find_mode="fast"), 23) == PROVISIONAL
    await_workers()
    assert convolve(handle, 23) == OWN
    assert "no worker can run" in caplog.text


def test_a_capture_waits_for_all_that_it_will_need(handles, monkeypatch):
    handle = handles(find_mode="fast")
    assert [convolve(handle, width) for width in (30, 31, 32, 31, 32)] == [PROVISIONAL] * 5
    monkeypatch.setattr(HostBackend, "is_capturing", lambda _: True)
    assert convolve(handle, 31) == OWN
    monkeypatch.setattr(scheduler.Scheduler, "submit", lambda *_: pytest.fail("it was not asked for in time"))
    assert convolve(handle, 32) == OWN


def test_changing_shapes_move_on_to_shared_kernels(handles, monkeypatch):
    monkeypatch.setattr("miopy.dispatch.deferral._PLANNING_SECONDS", 0)
    handle = handles(find_mode="fast")
    assert {convolve(handle, width) for width in range(40, 50)} == {PROVISIONAL}
    await_workers()
    compiles = handle.stats.compiles
    assert {convolve(handle, width) for width in range(50, 60)} == {("DirectGeneral", False)}
    assert handle.stats.compiles == compiles


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_script_without_a_guard_forks_and_is_killed_and_leaves_no_worker():
    code = """
        import os, time, miopy
        from tests.dispatch.test_deferral import convolve, eventually, scheduler_of
        print("started", flush=True)
        convolve(handle := miopy.Handle(), 77)
        print(eventually(scheduler_of(handle)._crew.slots.copy)[0].worker._process.pid, flush=True)
        time.sleep(0.3)
        if (child := os.fork()) == 0:  # Like a DataLoader's worker, it holds the pipes open.
            os.closerange(1, 3)
            time.sleep(60)
        print(child, flush=True)
        os.kill(os.getpid(), 9)
    """
    started, worker, child = python(code).stdout.split()

    def is_gone():
        try:
            return psutil.Process(int(worker)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        assert (started, eventually(is_gone), psutil.pid_exists(int(child))) == ("started", True, True)
    finally:
        os.kill(int(child), signal.SIGKILL)


def test_ranks_share_the_cores_and_a_bad_count_is_refused(monkeypatch):
    monkeypatch.setenv("MIOPY_WORKERS", "many")
    with pytest.raises(miopy.BadParameterError, match="MIOPY_WORKERS"):
        miopy.Handle()
    monkeypatch.delenv("MIOPY_WORKERS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert crew.most_workers(is_cpu=True) == 4
