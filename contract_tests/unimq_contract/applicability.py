"""Which tests cannot be run on which broker, and why."""

from urllib.parse import urlsplit

from unimq.adapter import adapters


def why_not(item, target):
    """Nothing, if the test applies."""
    adapter = adapters()[target.broker]
    has_port = any({**adapter.schemes, **adapter.tls_schemes}.values())
    if item.get_closest_marker("networked") and (target.in_process or not has_port):
        return "this broker is not reached over a socket"
    if target.url and item.get_closest_marker("restarts"):
        return "the suite never kills or restarts a server that it did not start"
    if target.url and ("relay" in item.fixturenames or "Relay" in item.function.__code__.co_names):
        if target.url.partition(":")[0].lower() in adapter.tls_schemes:
            return "the fault relay cannot carry TLS"
        if "," in _hosts(target.url):
            return "the fault relay takes one host"
        # Elsewhere, a broker could refer its clients to an address that goes around the relay.
        if urlsplit(target.url).hostname not in ("127.0.0.1", "localhost"):
            return "the fault relay needs the broker on 127.0.0.1"
        if not urlsplit(target.url).port:
            return "the fault relay needs a port in the URL"
    return ""


def _hosts(url):
    return url.partition("?")[0].rpartition("@")[2]
