"""What carries a message from an outbox to the inboxes that want it."""
