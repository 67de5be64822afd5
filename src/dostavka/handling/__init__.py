"""Handling: from the inbox to a handler's commit.

A message's way: `dispatcher` reads it from the `partitions` that this process has leased, `scheduler`
keeps it behind the earlier ones of its key, `executor` gives it a thread or a task, and `worker` runs
it in a `transaction` of its own. If that fails, `policy` decides what follows and `failures` does it.
"""
