"""Create the tables and the queues, and stock some tenants' shops: python -m examples.shop.prepare acme globex"""

import asyncio
import sys

from sqlalchemy import select, text

from . import services
from .tables import Base, Product, Stock
from .tenancy import current_tenant

PRODUCTS = {"tea": (450, 10_000), "teapot": (2900, 3)}
"""The price in cents of each, and how many a tenant starts with."""


async def prepare(tenants: list[str]) -> None:
    sessions = services.new_sessions()
    engine = sessions.kw["bind"]
    try:
        async with engine.begin() as connection:
            exempt = text("SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user")
            if await connection.scalar(exempt):
                sys.exit("This user ignores row-level security; put an ordinary one in DATABASE_URL")
            await connection.run_sync(Base.metadata.create_all)
        for tenant in tenants:
            current_tenant.set(tenant)
            async with sessions.begin() as session:
                if await session.scalar(select(Product.id).limit(1)) is None:
                    for sku, (cents, count) in PRODUCTS.items():
                        session.add_all([Product(sku=sku, cents=cents), Stock(sku=sku, count=count)])
    finally:
        await engine.dispose()
    for service in (services.shop(), services.warehouse()):
        service.setup()


if __name__ == "__main__":
    asyncio.run(prepare(sys.argv[1:]))
