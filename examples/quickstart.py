from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from dostavka import Context, Event, Service, operations


class OrderPlaced(Event, type="order.placed", key="order_id"):
    order_id: int


engine = create_engine("sqlite:///quickstart.db")
shop = Service("shop", database=engine)  # with broker="amqp://...", each can have its own database
warehouse = Service("warehouse", database=engine)


@warehouse.on(OrderPlaced)
def pack(event: OrderPlaced, ctx: Context) -> None:
    # Commits together with the message's receipt, so a repeat packs no second parcel.
    ctx.session.execute(text("INSERT INTO parcels VALUES (:id)"), {"id": event.order_id})


shop.setup()
warehouse.setup()
with Session(engine) as session, session.begin():
    session.execute(text("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)"))
    session.execute(text("CREATE TABLE IF NOT EXISTS parcels (order_id INTEGER)"))
    order_id = session.scalar(text("INSERT INTO orders DEFAULT VALUES RETURNING id"))
    event_id = shop.publish(session, OrderPlaced(order_id=order_id))  # exists only if the order commits

with shop.start(), warehouse.start():  # in production: dostavka run
    operations.settled(event_id, shop, warehouse, timeout=30)
print(f"Order {order_id} is packed.")
