from gateway import Gateway
from tests.docs.hooks import after, instead


def _session(**options):
    import shop

    tools = [shop.get_order, shop.refund, shop.fetch_page, shop.find_contact, shop.send_email]
    return Gateway("piece.yaml", tools=tools).session(**options)


@instead("is not known in this session")
def a_missing_fact(reader):
    return _session().call("refund", {"order_id": "A7", "amount": 5}).content


@after("session.tainted")
def only_the_users_address_goes_through(reader):
    session = _session()
    session.trust("Send it to ann@example.com.")
    assert session.call("fetch_page", {"url": "page"}).ok
    for to, verdict in {"ann@example.com": "allow", "stranger@example.net": "ask"}.items():
        assert session.check("send_email", {"to": to, "body": "Hello."}).verdict == verdict
