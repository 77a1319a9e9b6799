"""The pretended GPUs: what they are, and a record of what they were asked to do."""

import threading
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import ClassVar

MODELS = {
    "h100": (b"NVIDIA H100 80GB HBM3", "90", False),
    "a100": (b"NVIDIA A100-SXM4-80GB", "80", False),
    "v100": (b"Tesla V100-SXM2-32GB", "70", False),
    "p100": (b"Tesla P100-SXM2-16GB", "60", False),
    "t4": (b"Tesla T4", "75", False, 32),
    "l40s": (b"NVIDIA L40S", "89", False, 64),
    "a1000": (b"NVIDIA RTX A1000", "86", False, 64),
    "mi250": (b"AMD Instinct MI250X", "90", True),
}
#: The time of a call on the pretended clock, whatever its size. So timings never vary.
_CALL_SECONDS = 1e-6


@dataclass
class Modes:
    """The state of a cuBLAS handle."""

    math: int = 0
    pointer: int = 0


class OutOfMemoryError(MemoryError):
    pass


@dataclass(eq=False)
class Queue:
    """A stream's device, and how often the host has waited for the stream."""

    device: int
    non_blocking: bool = False
    waits: int = 0


@dataclass
class Allocation:
    """Device memory. What `queue` writes there has arrived once it has more `waits` than this."""

    queue: Queue
    waits: int


class Thread(threading.local):
    """What CUDA and CuPy keep for each thread. A new one starts on device 0."""

    def __init__(self):
        self.device = 0
        self.streams = []
        self.kernels = 0
        #: The seconds that its work has taken, as events show them.
        self.clock = 0.0


@dataclass
class Gpu:
    """A node's `count` devices of one model, each with `memory` bytes."""

    current: ClassVar["Gpu"]

    name: bytes
    capability: str
    is_hip: bool
    single_rate: int = 2
    count: int = 1
    memory: int = 2**33
    #: How many times as long as an int8 product any other call takes.
    int8_rate: float = 30
    #: The bytes that each device holds, and the most that it has held.
    used: Counter = field(default_factory=Counter)
    peak: Counter = field(default_factory=Counter)
    #: The devices that were ever made current. Each costs the process a context there.
    contexts: set[int] = field(default_factory=set)
    #: The bytes of each copy to the device, and of each from it.
    uploads: list[int] = field(default_factory=list)
    downloads: list[int] = field(default_factory=list)
    #: How often the host waited for the device.
    waits: int = 0
    #: The arithmetic that each gemmEx really ran in.
    products: list[str] = field(default_factory=list)
    #: How many of those had a matrix that was not aligned to 16 bytes.
    misaligned: int = 0
    #: How many other kernels were started.
    kernels: int = 0
    #: For each of our own kernels, the threads of each of its launches.
    threads: defaultdict = field(default_factory=lambda: defaultdict(list))
    #: Whether each copy to or from the host was on a non-blocking stream.
    copies_aside: list[bool] = field(default_factory=list)
    modes: dict[tuple[int, int], Modes] = field(default_factory=dict)

    def __post_init__(self):
        self.thread = Thread()
        # The garbage collector may free an array while its thread holds the lock.
        self.lock = threading.RLock()
        self._default_queues = [Queue(device) for device in range(self.count)]

    def use(self, device):
        if not 0 <= device < self.count:
            raise RuntimeError("cudaErrorInvalidDevice")
        self.thread.device = device
        self.contexts.add(device)

    @property
    def queue(self):
        """This thread's current stream. As in CuPy, it has one for each device."""
        device = self.thread.device
        entered = [stream for stream in self.thread.streams if stream.device == device]
        return entered[-1] if entered else self._default_queues[device]

    def allocate(self, memory):
        """Count the NumPy array `memory` against the current device for as long as it lives."""
        queue = self.queue
        with self.lock:
            if self.used[queue.device] + memory.nbytes > self.memory:
                raise OutOfMemoryError(f"Out of memory allocating {memory.nbytes:,} bytes")
            self.used[queue.device] += memory.nbytes
            self.peak[queue.device] = max(self.peak[queue.device], self.used[queue.device])
        weakref.finalize(memory, self._free, queue.device, memory.nbytes)
        return Allocation(queue, queue.waits)

    def _free(self, device, nbytes):
        with self.lock:
            self.used[device] -= nbytes

    def check_access(self, allocation):
        """Raise unless work that this thread queues now can read `allocation`."""
        theirs = allocation.queue
        ours = self.queue
        if theirs.device != ours.device:
            raise RuntimeError(
                f"cudaErrorIllegalAddress: device {ours.device} reads device {theirs.device}"
            )
        is_ordered = theirs is ours or not theirs.non_blocking
        if not is_ordered and theirs.waits == allocation.waits:
            raise RuntimeError("a race: another stream may still be writing this array")

    def launched(self):
        self.thread.kernels += 1
        self.thread.clock += _CALL_SECONDS
        with self.lock:
            self.kernels += 1

    def multiplied(self, arithmetic):
        self.products.append(arithmetic)
        self.thread.clock += _CALL_SECONDS / (self.int8_rate if arithmetic == "int8" else 1)

    def waited(self, queue=None):
        with self.lock:
            self.waits += 1
            (queue or self.queue).waits += 1

    def copied(self, sizes, nbytes):
        sizes.append(nbytes)
        self.copies_aside.append(self.queue.non_blocking)

    def handle(self):
        """As in CuPy, each thread has its own for each device."""
        handle = threading.get_ident(), self.thread.device
        self.modes.setdefault(handle, Modes())
        return handle
