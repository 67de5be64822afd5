"""The shop's API, which also runs its handlers: uvicorn --factory examples.shop.api:create_app"""

from typing import Annotated
from uuid import UUID, uuid4

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from dostavka import Refusal, Service

from . import services
from .contracts import OrderAccepted, OrderPaid, PlaceOrder
from .tables import OrderStatus
from .tenancy import current_tenant


async def enter_tenant(x_tenant: Annotated[str, Header(pattern=r"^[a-z0-9-]{1,40}$")]) -> None:
    """A real shop takes the tenant from the user's login, and not from a header that anyone can set."""
    current_tenant.set(x_tenant)


routes = APIRouter(dependencies=[Depends(enter_tenant)])


class NewOrder(BaseModel):
    customer: str = Field(pattern=r"^[^\x00]{1,100}$")
    sku: str = Field(pattern=r"^[\w-]{1,40}$")
    count: int = Field(1, ge=1, le=1000)


@routes.post("/orders", status_code=201)
async def place(order: NewOrder, request: Request, response: Response) -> dict[str, object]:
    shop: Service = request.app.state.shop
    command = PlaceOrder(order_id=uuid4(), **order.model_dump())
    async with request.app.state.sessions.begin() as session:
        command_id = await shop.send(session, command)
    try:
        answer = await shop.answer_async(command_id, OrderAccepted, timeout=10)
    except TimeoutError:
        response.status_code = 202  # it may still be accepted, which GET /orders/{id} will show
        return {"id": command.order_id}
    if isinstance(answer, Refusal):
        raise HTTPException(409, answer.reason)
    return {"id": command.order_id, "cents": answer.cents}


@routes.post("/orders/{order_id}/payment", status_code=202)
async def pay(order_id: UUID, request: Request) -> None:
    async with request.app.state.sessions.begin() as session:
        await status_of(session, order_id)  # another tenant's order is not found
        # With this id, a second request for one payment is a repeat, and has no effect.
        await request.app.state.shop.publish(session, OrderPaid(order_id=order_id), id=f"paid-{order_id}")


@routes.get("/orders/{order_id}")
async def show(order_id: UUID, request: Request) -> dict[str, object]:
    async with request.app.state.sessions() as session:
        return {"id": order_id, "status": await status_of(session, order_id)}


async def status_of(session: AsyncSession, order_id: UUID) -> str:
    history = select(OrderStatus.status).filter_by(order_id=order_id)
    if (status := await session.scalar(history.order_by(OrderStatus.id.desc()).limit(1))) is None:
        raise HTTPException(404, "no such order")
    return status


def create_app() -> FastAPI:
    sessions = services.new_sessions()
    shop = services.shop(sessions)
    app = FastAPI(lifespan=shop.lifespan)
    app.state.sessions, app.state.shop = sessions, shop
    app.include_router(routes)
    return app
