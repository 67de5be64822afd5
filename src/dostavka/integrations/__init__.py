"""Thin adapters between the engine and the stacks that applications use."""
