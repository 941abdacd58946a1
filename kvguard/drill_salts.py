"""Marks a request as a drill by its `cache_salt`.

The salt travels through routers, and keeps the request's blocks from all others. It is signed with the
operator's secret, which itself is never sent.
"""

import hmac
import os
import re
import time

MIN_SECRET_LENGTH = 16
VALID_SECONDS = 300  # to either side, since clocks differ
_SALT = re.compile("(kvguard-drill-([0-9]{1,12})-[0-9a-f]{16})-([0-9a-f]{32})")


def new_drill_salt(secret: str) -> str:
    name = f"kvguard-drill-{int(time.time())}-{os.urandom(8).hex()}"
    return f"{name}-{_signature(name, secret)}"


def is_drill_salt(salt: object, secret: str) -> bool:
    """Says whether it is recent, and signed with this secret."""
    if not (secret and isinstance(salt, str) and (match := _SALT.fullmatch(salt))):
        return False
    is_recent = abs(time.time() - int(match[2])) <= VALID_SECONDS
    return is_recent and hmac.compare_digest(match[3], _signature(match[1], secret))


class UsedSalts:
    """A server damages one block for a salt, so that a retry is left alone and a replay pages nobody."""

    def __init__(self) -> None:
        self._used: dict[str, float] = {}  # with the time by which each has expired

    def use(self, salt: str) -> bool:
        """Returns False if it has been used before."""
        if salt in self._used:
            return False
        now = time.time()
        self._used = {used: until for used, until in self._used.items() if until > now}
        self._used[salt] = now + 2 * VALID_SECONDS
        return True


def _signature(name: str, secret: str) -> str:
    """The control file is read in any letter case, and so its secret is too."""
    return hmac.digest(secret.strip().lower().encode(), name.encode(), "sha256")[:16].hex()
