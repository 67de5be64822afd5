"""A shop for many tenants: FastAPI, routers, row-level security, and an order saga."""
