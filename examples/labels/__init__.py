"""A shop asks a pool of workers for parcel labels. docs/examples.md shows how to run it."""
