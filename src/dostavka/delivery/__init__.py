"""The engine: relay, intake, dispatcher and worker. Each works in steps; the runtime gives it a thread."""
