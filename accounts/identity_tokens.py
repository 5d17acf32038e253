"""The short-lived JWT that identifies a call's member to an app, and the JWKS that verifies it."""

import hashlib
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from django.conf import settings
from jwt.algorithms import ECAlgorithm

from accounts.models import Member
from core.crypto import derive_keys

ALGORITHM = "ES256"
LIFETIME_SECONDS = 120


@cache
def _get_signing_keys() -> dict[str, ec.EllipticCurvePrivateKey]:
    curve = ec.SECP256R1()
    return {
        hashlib.sha256(seed).hexdigest()[:16]: ec.derive_private_key(
            int.from_bytes(seed) % (curve.group_order - 1) + 1, curve
        )
        for seed in derive_keys("signing")
    }


@cache
def _get_current_key() -> tuple[str, jwt.Key]:
    key_id, key = next(iter(_get_signing_keys().items()))
    return key_id, jwt.Key.load(key, ALGORITHM)


def issue_identity_token(member: Member, *, org: str, roles: Iterable[str], agent: str, audience: str) -> str:
    key_id, key = _get_current_key()
    now = int(time.time())
    claims = {
        "iss": settings.URL,
        "sub": member.name,
        "aud": audience,
        "org": org,
        "roles": sorted(roles),
        "act": {"sub": agent},  # the acting party of RFC 8693
        "iat": now,
        "exp": now + LIFETIME_SECONDS,
    }
    return jwt.encode(claims, key, ALGORITHM, headers={"kid": key_id})


def build_jwks() -> dict[str, Any]:
    return {
        "keys": [
            ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": key_id, "use": "sig", "alg": ALGORITHM}
            for key_id, key in _get_signing_keys().items()
        ]
    }
