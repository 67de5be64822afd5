"""Gives each job a thread, or a task if all of its subscription's handlers are async.

All subscriptions share the threads, which start only when they would help: while handlers wait for
something, and not when they would fight over the interpreter.
"""

import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from dostavka.handling.connections import ConnectionPool
from dostavka.handling.runner import Runner
from dostavka.handling.scheduler import Job
from dostavka.handling.threads import UsefulThreads
from dostavka.handling.worker import Worker

log = logging.getLogger("dostavka")

_IDLE_SECONDS = 30.0


class Executor:
    """Thread-safe."""

    def __init__(self, name: str, workers: list[Worker], pool: ConnectionPool) -> None:
        self.running: dict[Job, Worker] = {}
        """Also the jobs that the watchdog has given up, until their code returns."""
        self._name = name
        self._pool = pool
        self._runner: Runner = pool.runner
        self._context = contextvars.copy_context()
        self._on_tasks = [one for one in workers if self._runner.has_loop and one.is_async]
        self._on_threads = deque(one for one in workers if one not in self._on_tasks)
        self._lock = threading.Lock()
        self._idle_threads: list[threading.Event] = []
        self._busy_threads = 0
        self._is_waking = False
        self._is_stopped = False
        self._unanswered: deque[tuple[Job, Callable[[], None]]] = deque()
        """Jobs whose commits are on their way, oldest first, with what settles each."""
        self._threads = UsefulThreads()
        pool.before_waiting = self.read_answers

    def start_jobs(self) -> None:
        """Call whenever a job may have become ready to run."""
        with self._lock:
            jobs = [
                (worker, job) for worker in self._on_tasks for job in iter(partial(self._take, worker), None)
            ]
            self._add_thread()
        for worker, job in jobs:
            self._runner.spawn(partial(self._run_as_task, worker, job), self._context.copy())

    def count_blocked_threads(self) -> None:
        self._threads.count_blocked(
            [job for job, worker in list(self.running.items()) if worker not in self._on_tasks]
        )

    def stop(self) -> None:
        """Start no more jobs."""
        with self._lock:
            self._is_stopped = True
            for wake_event in self._idle_threads:
                wake_event.set()

    def _take(self, worker: Worker) -> Job | None:
        job = None if self._is_stopped else worker.scheduler.take()
        if job is not None:
            self.running[job] = worker
        return job

    def _run_as_task(self, worker: Worker, job: Job) -> None:
        try:
            worker.run(job)
        finally:
            del self.running[job]
            self.start_jobs()

    def _add_thread(self) -> None:
        """One at a time. Once it has a job, it adds the next if that would help too."""
        if self._is_waking or self._is_stopped or self._busy_threads + 1 > self._threads.wanted:
            return
        if self._busy_threads and self._pool.has_waiters:
            return
        if not any(worker.scheduler.can_start for worker in self._on_threads):
            return
        self._busy_threads += 1
        self._is_waking = True
        if self._idle_threads:
            self._idle_threads.pop().set()
        else:
            threading.Thread(target=self._serve, name=f"{self._name} worker", daemon=True).start()

    def _serve(self) -> None:
        wake_event = threading.Event()
        while True:
            with self._lock:
                self._is_waking = False
            while found := self._next_job(wake_event):
                self._run_on_thread(*found)
            if self.read_answers():
                self.start_jobs()
            if self._is_stopped:
                return
            wake_event.wait(_IDLE_SECONDS)
            with self._lock:
                if wake_event in self._idle_threads:
                    self._idle_threads.remove(wake_event)
                    return
            wake_event.clear()

    def _next_job(self, wake_event: threading.Event) -> tuple[Worker, Job] | None:
        """Subscriptions take turns. With no job, the thread counts as idle from here on."""
        with self._lock:
            wanted = self._threads.wanted
            for _ in range(0 if self._busy_threads > wanted else len(self._on_threads)):
                worker = self._on_threads[0]
                self._on_threads.rotate(-1)
                if worker.scheduler.can_start and (job := self._take(worker)):
                    if self._busy_threads < wanted:
                        self._add_thread()
                    return worker, job
            self._busy_threads -= 1
            self._idle_threads.append(wake_event)
            return None

    def _run_on_thread(self, worker: Worker, job: Job) -> None:
        cpu, settle = time.thread_time(), None
        try:
            # While the database works on this commit, the thread can go on with the next job.
            waits = self._runner.has_loop or not worker.scheduler.can_start or self._pool.has_waiters
            settle = self._runner.run(partial(worker.run, job, waits), self._context.copy())
        except BaseException:
            log.exception("%s: a worker failed", self._name)
        self._threads.note(job, time.thread_time() - cpu)
        if settle is None:
            del self.running[job]
        else:
            self._unanswered.append((job, settle))
        if not job.shares_receipt:  # otherwise the next job may share it too
            self.read_answers(leave=0 if self._pool.has_waiters else self._busy_threads)

    def read_answers(self, leave: int = 0) -> bool:
        """Settle the jobs whose commits have been sent, except the last few. True if there were any."""
        found = False
        # Not those that are sent meanwhile, or a caller with other duties might never get back to them.
        for _ in range(len(self._unanswered) - leave):
            try:
                job, settle = self._unanswered.popleft()
            except IndexError:  # another thread was quicker
                break
            try:
                self._context.copy().run(settle)
            except Exception:
                log.exception("%s: a worker failed", self._name)
            finally:
                del self.running[job]
            found = True
        return found
