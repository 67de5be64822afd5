"""Handling: from the inbox to a handler's commit."""
