"""The farm's certificate authority."""

import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from benchfarm.fleet.identities import Identity

# Boards without a clock battery boot in the past.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LIFETIME = timedelta(days=20 * 365)
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "benchfarm authority")])


def issue(keys: Path, identity: Identity) -> Path:
    """The folder with this identity's credentials, made on first use."""
    folder = identity.folder(keys)
    if not folder.exists():
        authority_pem, authority_key = _authority(keys / "authority")
        key = ec.generate_private_key(ec.SECP256R1())
        usages = [ExtendedKeyUsageOID.SERVER_AUTH] * identity.serves + [
            ExtendedKeyUsageOID.CLIENT_AUTH
        ] * identity.calls
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, identity.name)])
        certificate = (
            _certificate(subject, key, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(identity.name)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=True)
        )
        _write(folder, {"ca.pem": authority_pem, "cert.pem": _signed(certificate, authority_key), "key.pem": _pem(key)})
    return folder


def _authority(folder: Path) -> tuple[bytes, ec.EllipticCurvePrivateKey]:
    if not folder.exists():
        new = ec.generate_private_key(ec.SECP256R1())
        _write(folder, {"ca.pem": _signed(_certificate(_AUTHORITY, new, is_authority=True), new), "key.pem": _pem(new)})
    key = serialization.load_pem_private_key((folder / "key.pem").read_bytes(), password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return (folder / "ca.pem").read_bytes(), key


def _certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, is_authority: bool) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=datetime.now(timezone.utc) + _LIFETIME,
    ).add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)


def _signed(certificate: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> bytes:
    return certificate.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _write(folder: Path, files: dict[str, bytes]) -> None:
    partial = folder.with_name(f"partial-{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(mode=0o700)
    for name, content in files.items():
        (partial / name).touch(mode=0o600)
        (partial / name).write_bytes(content)
    partial.rename(folder)
