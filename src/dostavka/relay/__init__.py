"""Sending: from the outbox to the transport."""
