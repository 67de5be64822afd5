"""`make matrix`: the main suites on each supported release of the servers, Python and the libraries."""
