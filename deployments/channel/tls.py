"""How the two ends of a connection know each other, with nothing for an operator to set up.

A server makes a certificate and a secret when it starts. Both reach its callers inside Ray's own calls.
A caller trusts that certificate alone, and the server listens to no one who has not first sent the secret.
"""

import datetime
import ssl
import tempfile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Struct

SECRET_BYTES = 32


class Address(Struct, frozen=True):
    host: str
    port: int
    certificate: str
    secret: bytes
    is_auxiliary: bool = False  # it helps its stage's other replicas, and cannot stand in for them
    is_successor: bool = False  # it belongs to a stage that is replacing this one, and takes its calls too

    def __repr__(self) -> str:
        return f"Address({self.host}, {self.port})"


def make_server_context() -> tuple[ssl.SSLContext, str]:
    """And its certificate, whose dates hold on a node with any clock."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "stopline")])
    valid = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads a key only from a path
        file.write(private + certificate)
        context.load_cert_chain(file.name)
    return context, certificate.decode()


def make_client_context(address: Address) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=address.certificate)
    return context
