"""Factories for the two services: dostavka run examples.shop.services:shop examples.shop.services:warehouse"""

import os

from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

from dostavka import Router, Service

from . import checkout, orders, stock
from .tenancy import TenantSession, add_tenant, as_tenant

Sessions = async_sessionmaker[AsyncSession]


def new_sessions() -> Sessions:
    """`DATABASE_URL` names PostgreSQL, as in postgresql+asyncpg://shop@localhost/shop."""
    engine = create_async_engine(os.environ["DATABASE_URL"])
    return async_sessionmaker(engine, sync_session_class=TenantSession, expire_on_commit=False)


def shop(sessions: Sessions | None = None) -> Service:
    service = _for_tenants("shop", sessions or new_sessions(), orders.router)
    checkout.saga().attach(service)
    return service


def warehouse() -> Service:
    return _for_tenants("warehouse", new_sessions(), stock.router)


def _for_tenants(name: str, sessions: Sessions, router: Router) -> Service:
    service = Service(
        name,
        database=sessions,
        broker=os.environ.get("BROKER_URL") or None,
        namespace=os.environ.get("DEMO_NAMESPACE", "delivery"),
        propagate_headers=["tenant"],
    )
    service.on_publish(add_tenant)
    service.use(as_tenant)
    service.include(router)
    return service
