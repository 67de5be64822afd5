"""Dostavka against other ways to carry an event between two databases. See `python -m benchmarks -h`."""
