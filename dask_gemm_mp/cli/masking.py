"""Keeping the credentials in URLs out of what the commands print and save."""

from __future__ import annotations

import re

#: This matches a URL's user and password. The user is masked too, because it may be a token.
#: A password may hold "@" or "/". A colon with only digits after it starts a port, not a password.
_USER = re.compile(r"(?<=://)(?:[^/:?\s]*:(?!:|\d*/)(?:(?!://)\S)*|[^/?\s]*)@")
#: This matches a URL's whole query or fragment, because each service has its own name for the
#: signature in it. It leaves out punctuation that belongs to the sentence around the URL.
_QUERY = re.compile(r"""(://[^?#\s]*[?#])\S+?(?=[.,:;'")]*(?:\s|$))""")


def mask_credentials(text: str) -> str:
    """`text` with *** for the user, the password and the query of each URL in it."""
    without_users = _USER.sub("***@", text)
    return _QUERY.sub(r"\1***", without_users)
