"""The map of a large system, and the picture of a chain."""

import re

from dostavka import operations
from tests.console import large_system
from tests.console.support import Page, client_of
from tests.waiting import until
from tests.world import Other, Step, record


def types_on(page):
    return {attrs["title"] for _, attrs in page.tags if attrs.get("class") == "chip"}


def test_a_large_map_shows_the_flows_of_one_service_or_type(on_server):
    client = client_of(*large_system.build(on_server), timeout=60)
    whole = Page(client.get("/"))
    assert len(types_on(whole)) == 40 and len(whole.links("/?service=")) == 12
    assert not any(attrs.get("class") == "wires" for _, attrs in whole.tags)

    storefront = Page(client.get("/?service=storefront"))
    assert {name.split(".")[0] for name in types_on(storefront)} == {"storefront", "accounts", "returns"}
    assert len(types_on(storefront)) == 7
    basket = Page(client.get("/?type=storefront.basket.created"))
    assert types_on(basket) == {"storefront.basket.created"}
    ends = {link.partition("=")[2].removesuffix("#map") for link in basket.links("/?service=")}
    assert ends == {"storefront", "order-management", "payments", "analytics"}
    assert len(basket.links("/queue?")) == 4 < len(whole.links("/queue?"))


def test_a_chain_puts_each_message_under_the_handler_that_caused_it(on_server):
    shop, billing, mail = (on_server.service(name) for name in ("shop", "billing", "mail"))
    on_server.on(billing, Step)(lambda step, ctx, work: work.publish(Other(key=step.key, n=1)))
    on_server.on(mail, Step, Other)(record)
    on_server.start(shop, billing, mail)
    (sent,) = on_server.publish(shop, Step(key="a", n=0))
    until(lambda: sorted(on_server.effects(mail).get("a", [])) == [0, 1])
    until(lambda: not any(one.waits for one in operations.trace(sent, shop, billing, mail).messages))

    client = client_of(shop, billing, mail)
    (link,) = Page(client.get("/message", params={"id": sent})).links("/chain")
    items = re.findall(r"<li .*?</li>", client.get(link).text, re.DOTALL)
    rows = [(item.count('"guide"'), " ".join(re.sub("<.*?>", "", item).split()[:3])) for item in items]
    assert rows == [
        (0, "test.step from shop"),
        (1, "to billing Handled"),
        (2, "test.other from billing"),
        (3, "to mail Handled"),
        (1, "to mail Handled"),
    ]
