"""Real processes and servers under random faults, judged by the business tables. See docs/chaos.md."""
