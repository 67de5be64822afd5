"""The stacks under test, listed in `benchmarks.catalog`. The other modules are parts that they share.

A stack's module is imported only in child processes. It reads `Job.current()` and defines:

- `prepare()`: create its tables and its queue;
- `fill()`: put `job.chunks()` in the outbox;
- `relay()` and `consumer()`: run until SIGTERM; the consumer's effect is a statement from `tally`;
- for the latency and writers scenarios, `engine` and `publish(session, key, number)`;
- for a stack that only writes, `transact(key, number)` in their place;
- if its handler publishes, `auditor()`: tally those events in the producer's database, until SIGTERM.
"""
