"""Checks the TLS certificate and key before the model loads, so that a mistake in them fails at once."""

import ssl
from os.path import expanduser
from typing import Any

from radixlm.config import ServerArgs
from radixlm.errors import StartupError


def check_tls(args: ServerArgs) -> dict[str, Any]:
    """Returns uvicorn's TLS settings, which are empty for plain HTTP."""
    if args.ssl_certfile is None:
        if args.ssl_keyfile or args.ssl_keyfile_password:
            raise StartupError("--ssl-keyfile and its password need --ssl-certfile")
        return {}
    certificate, key = expanduser(args.ssl_certfile), args.ssl_keyfile and expanduser(args.ssl_keyfile)
    try:
        # With no password at all, OpenSSL would wait for one at the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, args.ssl_keyfile_password or "")
    except (OSError, ValueError) as error:
        raise StartupError(
            "--ssl-certfile and --ssl-keyfile must be a PEM certificate and its own key, "
            f"and an encrypted key needs --ssl-keyfile-password ({error})"
        ) from error
    return {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_keyfile_password": args.ssl_keyfile_password}
