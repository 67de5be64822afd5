"""Receiving: from the broker to the inbox."""
