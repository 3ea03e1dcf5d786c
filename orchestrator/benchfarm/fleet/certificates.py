"""The farm's certificate authority."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from benchfarm.fleet.identities import RENEW_WITH_LEFT, Identity
from benchfarm_agent.rpc.transport import Credentials

# Boards without a clock battery boot in the past.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)  # RFC 5280's date for no expiry.
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "benchfarm authority")])


def kept(keys: Path, identity: Identity) -> Path:
    """The folder with the credentials of an identity on this machine, made on first use."""
    return _made_once(keys / identity.name, lambda: issue(keys, identity))


def issue(keys: Path, identity: Identity) -> Credentials:
    """A new key, which is not kept here, and its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    return Credentials(_authority(keys).certificate_pem, _certify(keys, identity, key.public_key()), _pem(key))


def renew(keys: Path, identity: Identity, certificate_pem: bytes) -> bytes:
    """A later certificate for the same key."""
    return _certify(keys, identity, x509.load_pem_x509_certificate(certificate_pem).public_key())


def lapses_at(certificate_pem: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate_pem).not_valid_after_utc


def is_due(certificate_pem: bytes) -> bool:
    return lapses_at(certificate_pem) - datetime.now(timezone.utc) < RENEW_WITH_LEFT


def _certify(keys: Path, identity: Identity, public_key: Any) -> bytes:
    signer = serialization.load_pem_private_key(_authority(keys).key_pem, password=None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    usages = [ExtendedKeyUsageOID.SERVER_AUTH] * identity.serves + [ExtendedKeyUsageOID.CLIENT_AUTH] * identity.calls
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, identity.name)])
    until = datetime.now(timezone.utc) + identity.lifetime if identity.lifetime else _NEVER
    certificate = (
        _certificate(subject, public_key, until, is_authority=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(identity.name)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=True)
    )
    return _signed(certificate, signer)


def _authority(keys: Path) -> Credentials:
    def make() -> Credentials:
        key = ec.generate_private_key(ec.SECP256R1())
        pem = _signed(_certificate(_AUTHORITY, key.public_key(), _NEVER, is_authority=True), key)
        return Credentials(pem, pem, _pem(key))

    return Credentials.read(_made_once(keys / "authority", make))


def _certificate(subject: x509.Name, public_key: Any, until: datetime, is_authority: bool) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=until,
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)


def _signed(certificate: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> bytes:
    return certificate.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _made_once(folder: Path, make: Callable[[], Credentials]) -> Path:
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder.parent))
        make().write(partial)
        with suppress(OSError):  # Another process was first, and its keys stand.
            partial.rename(folder)
        shutil.rmtree(partial, ignore_errors=True)
    return folder
