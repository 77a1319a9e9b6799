"""Keeping the credentials in URLs out of what the commands print and save."""

from __future__ import annotations

import re

#: A user's name may be a token, so it goes with the password. That may hold "@" or "/", but a
#: colon that only digits follow starts a port.
_USER = re.compile(r"(?<=://)(?:[^/:?\s]*:(?!:|\d*/)(?:(?!://)\S)*|[^/?\s]*)@")
#: Services name their signatures as they please, so all of a query or a fragment goes. The
#: punctuation of a sentence around the URL stays.
_QUERY = re.compile(r"""(://[^?#\s]*[?#])\S+?(?=[.,:;'")]*(?:\s|$))""")


def mask_credentials(text: str) -> str:
    """`text` with *** for the user, the password and the query of each URL in it."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", text))
