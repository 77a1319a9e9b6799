"""The double's array, which never mixes with NumPy's and flushes float32 subnormals like CuPy."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from support.fake_cupy.hardware import Gpu

#: The allocation that each pointer that was handed out points into.
allocations = weakref.WeakValueDictionary()
#: The `Allocation` of each NumPy array that stands for device memory, by its id.
_owners = weakref.WeakValueDictionary()


class Device:
    def __init__(self, device=None):
        self.id = Gpu.current.thread.device if device is None else device
        self._before = []

    def __enter__(self):
        self._before.append(Gpu.current.thread.device)
        return self.use()

    def __exit__(self, *error):
        Gpu.current.use(self._before.pop())

    def use(self):
        Gpu.current.use(self.id)
        return self

    @property
    def compute_capability(self):
        return Gpu.current.capability


@contextmanager
def _switched_to(device):
    """CuPy reads an array on its own device, when it copies it to the host or to another."""
    thread = Gpu.current.thread
    before = thread.device
    thread.device = device.id
    try:
        yield
    finally:
        thread.device = before


def checked(dtype):
    """Return `dtype` as a NumPy dtype, or raise as CuPy does if it has no such type."""
    dtype = np.dtype(dtype)
    if dtype.char not in "?bhilqBHILQefd" or dtype.isbuiltin == 2 or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    return dtype


def unwrap(x):
    """The memory of a device array; a scalar as it is."""
    if isinstance(x, ndarray):
        return x._memory
    if isinstance(x, np.generic):
        checked(x.dtype)
    elif not isinstance(x, bool | int | float):
        raise TypeError(f"Unsupported type {type(x)}")
    return x


def flushed(x):
    """Return `x` with its float32 subnormals as zeros, which is how CuPy's kernels see it."""
    if getattr(x, "dtype", None) != np.float32:
        return x
    with np.errstate(all="ignore"):
        tiny = (np.abs(x) < np.finfo(np.float32).tiny) & (x != 0)
    return np.where(tiny, np.copysign(np.float32(0), x), x) if tiny.any() else x


def cast(x, dtype, order="K"):
    """A copy within one dtype keeps every bit; a conversion flushes."""
    x = np.asarray(x)
    if x.dtype == dtype:
        return x.copy(order)
    with np.errstate(all="ignore"):
        return flushed(flushed(x).astype(checked(dtype), order))


def _count_strided_copies(inputs, out):
    """CuPy copies an operand that is contiguous in neither order, and a strided result too."""
    is_copied = [not (x.flags.c_contiguous or x.flags.f_contiguous) for x in inputs]
    is_copied.append(out is not None and not out.flags.c_contiguous)
    for _ in range(sum(is_copied)):
        Gpu.current.launched()


def elementwise(ufunc, inputs, out=None, casting="same_kind", dtype=None):
    Gpu.current.launched()
    if ufunc is np.matmul:
        _count_strided_copies(inputs, out)
    options = {} if dtype is None else {"dtype": dtype}
    with np.errstate(all="ignore"):
        result = flushed(ufunc(*(flushed(unwrap(x)) for x in inputs), **options))
    if out is None:
        return ndarray(np.array(result, order="C"))
    if not isinstance(out, ndarray):
        raise TypeError("Output arguments type must be cupy.ndarray")
    np.empty(0, result.dtype).astype(out.dtype, casting=casting)
    out._memory[...] = cast(result, out.dtype)
    return out


def _forwarded(name):
    return property(lambda self: getattr(self._bytes, name))


def _reduction(name):
    def method(self, axis=None):
        Gpu.current.launched()
        with np.errstate(all="ignore"):
            return ndarray(getattr(flushed(self._memory), name)(axis))

    return method


def _on_host(convert):
    def method(self):
        if self.ndim and convert is not bool:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        Gpu.current.waited()
        return convert(self._memory)

    return method


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, memory, base=None):
        self._bytes = np.asarray(memory)
        self._base = base
        checked(self._bytes.dtype)
        root = _root(self._bytes)
        with Gpu.current.lock:
            self._allocation = _owners.get(id(root)) or Gpu.current.allocate(root)
            _owners[id(root)] = self._allocation

    @property
    def _memory(self):
        """The entries, for work that is queued on the current device and stream."""
        Gpu.current.check_access(self._allocation)
        return self._bytes

    @property
    def device(self):
        return Device(self._allocation.queue.device)

    shape, dtype, strides, ndim = map(_forwarded, ("shape", "dtype", "strides", "ndim"))
    size, itemsize, nbytes = map(_forwarded, ("size", "itemsize", "nbytes"))
    max, min, all, any = map(_reduction, ("max", "min", "all", "any"))
    __bool__, __int__, __float__ = map(_on_host, (bool, int, float))

    def _derived(self, memory):
        memory = np.asarray(memory)
        shared = _root(memory) is _root(self._bytes)
        return ndarray(memory, (self if self._base is None else self._base) if shared else None)

    @property
    def base(self):
        return self._base

    @property
    def flags(self):
        flags = self._bytes.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        with Gpu.current.lock:
            allocations[self._memory.ctypes.data] = _root(self._memory)
        return SimpleNamespace(ptr=self._memory.ctypes.data)

    @property
    def __cuda_array_interface__(self):
        return self._bytes.__array_interface__

    @property
    def T(self):
        return self._derived(self._bytes.T)

    def get(self, *, out=None):
        Gpu.current.copied(Gpu.current.downloads, self.nbytes)
        Gpu.current.waited()
        with _switched_to(self.device):
            memory = self._memory
        if out is None:
            return memory.copy("C")
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError("Shape or dtype mismatch")
        out[...] = memory
        return out

    def item(self):
        return self.get().item()

    def astype(self, dtype, order="K", *, copy=True):
        if not copy and self.dtype == dtype:
            return self
        Gpu.current.launched()
        return ndarray(cast(self._memory, checked(dtype), order))

    def copy(self, order="C"):
        Gpu.current.launched()
        with _switched_to(self.device):
            memory = self._memory
        return ndarray(memory.copy(order))

    def view(self, dtype=None):
        if checked(dtype).itemsize != self.itemsize and not self.flags.c_contiguous:
            raise ValueError("To change to a dtype of a different size, it must be contiguous")
        return self._derived(self._bytes.view(dtype))

    def reshape(self, *shape):
        return self._derived(self._memory.reshape(*shape))

    def sum(self, axis=None, dtype=None):
        Gpu.current.launched()
        with np.errstate(all="ignore"):
            return ndarray(flushed(self._memory).sum(axis, dtype))

    def diagonal(self):
        return self._derived(self._bytes.diagonal())

    def take(self, indices):
        Gpu.current.launched()
        return ndarray(self._memory.take(unwrap(indices), mode="wrap"))

    def __len__(self):
        return len(self._bytes)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index):
        part = self._bytes[_on_device(index)]
        if _root(np.asarray(part)) is not _root(self._bytes):
            Gpu.current.check_access(self._allocation)
            Gpu.current.launched()
            part = np.array(part, order="C")
        return self._derived(part)

    def __setitem__(self, index, value):
        Gpu.current.launched()
        self._memory[_on_device(index)] = cast(unwrap(value), self.dtype)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=(None,), **options):
        if method != "__call__":
            return NotImplemented
        return elementwise(ufunc, inputs, *out, **options)

    def __array_function__(self, func, types, args, kwargs):
        from support.fake_cupy.routines import PUBLIC

        return PUBLIC[func.__name__](*args, **kwargs) if func.__name__ in PUBLIC else NotImplemented

    def __reduce__(self):
        from support.fake_cupy.routines import asarray

        return asarray, (self.get(),)


def _root(memory):
    return memory.base if isinstance(memory.base, np.ndarray) else memory


def _on_device(index):
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if not (
            part is None or part is ... or isinstance(part, slice | int | np.integer | ndarray)
        ):
            raise TypeError(f"an index of type {type(part)} would be copied to the device")
    return tuple(part._memory if isinstance(part, ndarray) else part for part in parts)
