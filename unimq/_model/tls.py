"""A URL's TLS options. No choice of them lets just any certificate in."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from unimq._model.errors import ConfigError

if TYPE_CHECKING:
    import ssl

FILES = ("cafile", "certfile", "keyfile")
OPTIONS = (*FILES, "servername", "check_hostname")
#: redis-py's names, so that an application can give one URL to both.
ALIASES = {
    "ssl_ca_certs": "cafile",
    "ssl_certfile": "certfile",
    "ssl_keyfile": "keyfile",
    "ssl_check_hostname": "check_hostname",
    "ssl_cert_reqs": "ssl_cert_reqs",
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def context(options: Mapping[str, str]) -> "ssl.SSLContext":
    # Only now, because gevent must patch it first, and an application may import unimq before it patches.
    import ssl

    checks_name = _checks_name(options)
    if options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_") not in ("required", "optional"):
        raise ConfigError(
            "unimq always verifies the server, so ssl_cert_reqs can only be 'required'. In its place write "
            "cafile=FILE&check_hostname=false, where FILE holds the server's CA or its own certificate"
        )
    if "keyfile" in options and "certfile" not in options:
        raise ConfigError("the URL option keyfile needs certfile too")
    try:
        made = ssl.create_default_context(cafile=options.get("cafile"))
        if "certfile" in options:
            # With no password given, OpenSSL would stop and ask for one on the terminal.
            made.load_cert_chain(options["certfile"], options.get("keyfile"), password="")
    except (OSError, ValueError) as error:
        files = {name: options[name] for name in FILES if name in options}
        raise ConfigError(f"cannot load the TLS files {files}: {error}") from None
    if "cafile" in options:
        # Whatever the file holds is trusted, be it a root, an intermediate or the server's own certificate.
        # Python 3.13's strictness would refuse most that are made with a plain `openssl req`.
        made.verify_flags = made.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    made.check_hostname = checks_name
    if "servername" in options:
        _always_expect(made, options["servername"])
    return made


def _checks_name(options: Mapping[str, str]) -> bool:
    checks = _BOOLEANS.get(options.get("check_hostname", "true").lower())
    if checks is None:
        raise ConfigError("the URL option check_hostname must be true or false")
    if not checks and "cafile" not in options:
        raise ConfigError(
            "check_hostname=false needs cafile too, because anybody can get a certificate from a public CA. "
            "If the server's is from one, write servername=NAME with the name that it holds"
        )
    return checks


def _always_expect(made: "ssl.SSLContext", name: str) -> None:
    """Client libraries pass the host that they dialled, and a context has no setting to overrule that."""
    try:
        is_name = name.encode("idna") and name.isprintable()
    except UnicodeError:
        is_name = False
    if not is_name:
        raise ConfigError("the URL option servername must be a host name")
    wrap = made.wrap_socket

    def wrap_socket(*args: Any, **options: Any) -> "ssl.SSLSocket":
        options["server_hostname"] = name
        return wrap(*args, **options)

    made.wrap_socket = wrap_socket  # type: ignore[method-assign]
