"""Three readers of one stream of order events."""
