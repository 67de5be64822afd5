"""Status, trace and repair: the one layer under Python callers, the command line and the console."""
