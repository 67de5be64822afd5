"""A shop asks a pool of workers for parcel labels. docs/commands.md shows how to run it."""
