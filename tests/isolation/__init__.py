"""A handler runs as a web request does, and what goes wrong in one stays with that one."""
