"""What the host spends on driving a GPU, however little work each call does."""

from __future__ import annotations

from typing import NamedTuple

#: The seconds that are assumed for starting a kernel or an upload, with the Python code around it.
LAUNCH_SECONDS = 1e-5
#: The seconds that are assumed for a wait, with the small decomposition that it mostly waits for.
WAIT_SECONDS = 1e-4


class Calls(NamedTuple):
    launches: float = 0
    waits: float = 0

    @property
    def seconds(self) -> float:
        return self.launches * LAUNCH_SECONDS + self.waits * WAIT_SECONDS
