"""Lets a caller sleep until something has happened in another process, in place of polling for it."""
