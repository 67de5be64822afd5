"""An editorial API tells a catalog and an audit log about articles. `make demo` runs all three."""
