"""Threads, signals and health: what keeps the engine stepping."""
