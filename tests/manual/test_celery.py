"""The command that the page makes of a Celery task, with a provider that fails once."""

import subprocess
import sys

from tests.manual.reader import Reader, page

SHOP = """
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

Session = sessionmaker(create_engine("sqlite:///shop.db"))
ADD_ORDER = text("INSERT INTO orders VALUES (:order_id)")
ADD_PAYMENT = text("INSERT INTO payments VALUES (:order_id, :payment_id)")

class provider:
    keys = []

    def charge(cents, idempotency_key):
        provider.keys.append(idempotency_key)
        if len(provider.keys) == 1:
            raise ConnectionError
        return f"paid {cents}"
"""

PROGRAM = """
from sqlalchemy import text
from billing import Session, place_order, provider, service
from tests.waiting import until

def payments():
    with Session() as session:
        return session.execute(text("SELECT * FROM payments")).all()

with Session.begin() as session:
    session.execute(text("CREATE TABLE orders (id INTEGER)"))
    session.execute(text("CREATE TABLE payments (order_id INTEGER, id TEXT)"))
service.setup()
place_order(42, 500)
with service.start():
    until(payments)
print(payments(), len(provider.keys), "calls,", len(set(provider.keys)), "key")
"""


def test_the_moved_task_is_retried_with_one_idempotency_key_and_pays_once(tmp_path, pytestconfig):
    reader = Reader(tmp_path, sys.executable)
    reader.follow(page("how-to/celery.md", {}))
    (tmp_path / "shop.py").write_text(SHOP)
    program = f"import sys; sys.path.append({str(pytestconfig.rootpath)!r})\n{PROGRAM}"

    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert ran.stdout == "[(42, 'paid 500')] 2 calls, 1 key\n", ran.stderr
