"""The text of a file, however it is compressed and encoded."""

import io
from json import detect_encoding

from xopen import xopen

from dask_gemm_mp.storage.fs import Location


def read_text(location: Location, limit: int | None = None) -> io.TextIOWrapper:
    """The text, or that of the first `limit` bytes, with every line end read as a newline."""
    # The copy has no name, so xopen goes by the content and not by the extension. It is longer
    # than `limit` because a compressed block can only be inflated whole.
    with location.open() as file:
        packed = io.BytesIO(file.read(4 * limit if limit else -1))
    with xopen(packed, "rb", threads=0) as stream:
        data = stream.read(limit if limit else -1)
    # A byte-order mark, or a first character in ASCII, tells UTF-8, UTF-16 and UTF-32 apart. Code
    # pages differ from UTF-8 only in labels, whose bytes are kept as they are.
    return io.TextIOWrapper(io.BytesIO(data), detect_encoding(data), errors="surrogateescape")
