"""Why a connection fails, layer by layer. gRPC says only that it did."""

import asyncio
import errno
import socket
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from benchfarm.spec.inventory import split_address
from benchfarm_agent.rpc.transport import Credentials

Outcome = Literal["unknown name", "unreachable", "refused", "frozen", "not ours", "other name", "lapsed", "answers"]
_WITHIN_S = 3
_VERIFY_OUTCOMES: dict[int, Outcome] = {10: "lapsed", 62: "other name"}  # OpenSSL's X509_V_ERR codes.


async def knock(address: str, server_name: str, credentials: Credentials) -> Outcome:
    loop = asyncio.get_running_loop()
    try:
        connecting = loop.create_connection(asyncio.Protocol, *split_address(address, "the inventory"))
        transport, protocol = await asyncio.wait_for(connecting, _WITHIN_S)
    except (socket.gaierror, UnicodeError):
        return "unknown name"
    except (OSError, asyncio.TimeoutError) as error:
        # With several addresses, asyncio joins their errors into one text.
        return "refused" if f"[Errno {errno.ECONNREFUSED}]" in str(error) else "unreachable"
    try:
        handshake = loop.start_tls(transport, protocol, _context(credentials), server_hostname=server_name)
        await asyncio.wait_for(handshake, _WITHIN_S)
    except asyncio.TimeoutError:
        return "frozen"
    except ssl.SSLCertVerificationError as error:
        return _VERIFY_OUTCOMES.get(error.verify_code, "not ours")
    except OSError:
        return "not ours"
    finally:
        transport.abort()
    return "answers"


def _context(credentials: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=credentials.authority_pem.decode())
    context.set_alpn_protocols(["h2"])
    # The ssl module reads a key only from a file. On a full disk, the server's side is still checked.
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        Path(folder, "own.pem").write_bytes(credentials.certificate_pem + credentials.key_pem)
        context.load_cert_chain(Path(folder, "own.pem"))
    return context
