"""Keeps five processes running some schedules for the seconds in argv, and kills them at random."""

import multiprocessing
import random
import signal
import sys
import time
from datetime import timedelta

from dostavka.store import outbox
from tests.isolation.apps import service
from tests.schedules.support import tick

NAMES = "abcdef"


def sometimes_dying(function):
    """A kill at a random time would seldom fall between a schedule's update and its message's insert, or after both."""

    def call(*arguments):
        dice = random.random() if arguments[-1] else 1
        if dice < 0.08:
            signal.raise_signal(signal.SIGKILL)
        function(*arguments)
        if dice < 0.16:
            signal.raise_signal(signal.SIGKILL)

    return call


def slow_tick(at):
    time.sleep(0.02)  # long enough for all the processes to go for the same occurrence
    return tick(at)


def serve():
    signal.alarm(60)  # in case this parent is killed
    service.run()


def start():
    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    return process


for name in NAMES:
    service.schedule(timedelta(seconds=1), name=name, missed="all")(slow_tick)
outbox.add = sometimes_dying(outbox.add)

processes, deaths = [start() for _ in range(5)], 0
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    time.sleep(random.uniform(0.1, 0.9))
    random.choice(processes).kill()
    for number, process in enumerate(processes):
        if not process.is_alive():
            processes[number], deaths = start(), deaths + 1
for process in processes:
    process.kill()
    process.join()
print("deaths", deaths)
