"""What a test can say that it needs, and which tests cannot be run on which broker."""

from unimq.port import OPTIONAL

MARKERS = {
    "needs(*methods)": "needs these optional methods of the port",
    "networked": "needs a broker that is reached over a socket",
    "relay": "cuts or freezes the link to the broker, through the fixture `relay`",
    "restarts": "kills or restarts the broker",
    "replicated": "starts the broker as several nodes, and takes one away",
    "redis_outage": "starts a Redis of its own, and takes it away",
    "quiet": "checks a promised time, so it needs a machine that is not busy",
    "only_through(interface)": "is about what only `asyncio` or the `port` has, so it runs once",
}


def why_not(item, target):
    """Nothing, if the test applies."""
    marked = item.get_closest_marker
    needed = {method for marker in item.iter_markers("needs") for method in marker.args}
    assert needed <= set(OPTIONAL), f"{item.name} needs a method that the port does not have"
    if lacking := needed - target.adapter.implements:
        return f"the adapter does not implement {' or '.join(sorted(lacking))}"
    has_socket = any(target.adapter.ports.values()) and not target.in_process
    if (marked("networked") or marked("relay")) and not has_socket:
        return "this broker is not reached over a socket"
    if target.url and marked("restarts"):
        return "the suite never kills or restarts a server that it did not start"
    if marked("replicated") and not target.can_replicate:
        return "the adapter has no recipe for a replicated server"
    return _why_no_relay(target) if target.url and marked("relay") else ""


def _why_no_relay(target):
    if target.endpoints[0].tls:
        return "the fault relay cannot carry TLS"
    # Elsewhere, a broker could refer its clients to an address that goes around the relay.
    if any(endpoint.host not in ("127.0.0.1", "localhost") for endpoint in target.endpoints):
        return "the fault relay needs the broker on 127.0.0.1"
    return ""
