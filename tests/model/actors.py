"""Runs engine steps as greenlets, so that one can stop, fail or die at any statement while others go on."""

import contextlib
import math
import select
import sqlite3

import greenlet
import psycopg
from psycopg.waiting import Ready, Wait

from dostavka.errors import BrokerUnavailable, ConnectionLost
from dostavka.store.drivers.psycopg import PsycopgSql
from dostavka.store.sql import Sql


class Killed(BaseException):
    """Unwinds a dead process's step. Every later statement raises it too, so no `finally` can write."""


class Actor:
    """What would be one thread."""

    def __init__(self, name, step, connection=None):
        self.name = name
        self.connection = connection
        self.frozen = False
        self._step = step
        self._task = None
        self._fuel = math.inf
        self._then = "pause"
        self._dead = False

    def __repr__(self):
        return self.name

    @property
    def busy(self):
        return bool(self._task)

    def turn(self, points=math.inf, then="pause"):
        """Run to the end of a step, unless it has more than this many points. `then` says what happens there:

        "pause" stops at the first point where others can go on, and "halt" at once, for a kill.
        "cut" loses the connection before the statement, and "cut after" loses only its answer.
        """
        if self.frozen:
            return
        self._fuel, self._then = points, then
        if not self._task:
            self._task = greenlet.greenlet(self._run)
            self._task.actor = self
        self._task.switch()

    def _run(self):
        try:
            self._step()
        except (ConnectionLost, BrokerUnavailable, Killed):
            pass
        except Exception as error:
            if not isinstance(error.__cause__, psycopg.errors.DeadlockDetected):
                raise

    def kill(self):
        self._dead = True
        if self._task:
            self._task.throw(Killed)
        if self.connection is not None:
            drop(self.connection)

    def pause(self):
        self._task.parent.switch()

    def point(self, may_pause):
        if self._dead:
            raise Killed
        self._fuel -= 1
        if self._fuel >= 0:
            return None
        if self._then.startswith("cut"):
            self._fuel = math.inf
            return self._then
        if may_pause or self._then == "halt":
            self.pause()
        return None


def drop(connection):
    """End any connection as the system would, with no rollback."""
    if (driver := getattr(connection, "driver", None)) is not None:
        driver.native.close()
    connection.close()


class Waiter:
    """An actor that waits for one of the pool's connections lets the others go on."""

    is_woken = False

    def wait(self):
        while not self.is_woken:
            current().pause()

    def wake(self):
        self.is_woken = True


def current():
    return getattr(greenlet.getcurrent(), "actor", None)


def point(may_pause=True):
    """A place where the running actor, if any, can be interrupted. Returns the cut that is due, if one is."""
    actor = current()
    return actor and actor.point(may_pause)


def _in_transaction(sql):
    with contextlib.suppress(sqlite3.ProgrammingError):  # it has been cut
        return sql.cursor.connection.in_transaction
    return False


def intercept(patch, is_blocked):
    """Make every statement of the library a point."""

    def intercepted(execute):
        def run(sql, text, *more):
            # SQLite's one writer would keep every other actor waiting, and with them this thread.
            locked = sql.dialect.single_writer and _in_transaction(sql)
            cut = point(not locked)
            result = None if cut == "cut" else execute(sql, text, *more)
            if cut:
                connection = sql.cursor.connection
                error = connection.OperationalError("the connection was cut")
                if sql.dialect.single_writer:
                    sql.cursor.close()  # or an unfinished statement keeps its lock
                connection.close()
                raise error
            return result

        return run

    for name in ("_execute", "_execute_many", "script"):
        patch(Sql, name, intercepted(getattr(Sql, name)))
    patch(PsycopgSql, "script", intercepted(PsycopgSql.script))

    wait = psycopg.Connection.wait

    def wait_or_give_way(connection, exchange, *more, **options):
        """An actor that waits for a paused one's lock pauses too."""
        if (actor := current()) is None:
            return wait(connection, exchange, *more, **options)
        socket, pid = [connection.pgconn.socket], connection.pgconn.backend_pid
        try:
            wanted = next(exchange)
            while True:
                read, write, _ = select.select(
                    socket if wanted & Wait.R else [], socket if wanted & Wait.W else [], [], 0.005
                )
                if read or write:
                    wanted = exchange.send((Ready.R if read else 0) | (Ready.W if write else 0))
                elif greenlet.greenlet(is_blocked).switch(pid):  # asked as no actor
                    actor.pause()
        except StopIteration as stop:
            return stop.value

    patch(psycopg.Connection, "wait", wait_or_give_way)


class Clock:
    """Stands in for the engine's `time` module and the database's clock. It moves only when told to."""

    def __init__(self, dialects):
        self.now = 1000.0
        self._dialects = dialects
        for dialect in dialects:
            dialect.clock = "CAST(1000000 AS double precision)"
            dialect.advance(0)

    def monotonic(self):
        return self.now

    perf_counter = monotonic

    def thread_time(self):
        return 0.0

    def sleep(self, seconds):
        pass

    def advance(self, seconds):
        self.now += seconds
        for dialect in self._dialects:
            dialect.advance(seconds)
