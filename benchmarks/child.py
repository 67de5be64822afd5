"""`python -m benchmarks.child ROLE`: one process of a stack."""

import importlib
import sys

from . import writer
from .job import Job, wait_for_start

role = sys.argv[1]
job = Job.current()
stack = importlib.import_module(job.module)
if role == "paced":
    writer.paced(job, stack)
elif role == "flat-out":
    writer.flat_out(job, stack)
elif role == "load":
    if job.start == 0:
        stack.prepare()
    stack.fill()
else:
    wait_for_start()
    getattr(stack, role)()
