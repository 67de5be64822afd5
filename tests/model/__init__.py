"""The real engine, stepped by hand on one thread and compared with a model. See docs/chaos.md."""
