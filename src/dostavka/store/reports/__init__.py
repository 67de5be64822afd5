"""The queries behind `dostavka.operations`. Each takes a `QueueTable`, or names its owner."""
