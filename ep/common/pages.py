"""What Python's `mmap` does not offer: addresses with no memory behind them, and maps that hold no file descriptor."""

import ctypes
import mmap
import os
import sys
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p
from typing import Any, BinaryIO

from onnxruntime_ep_opencl.common.finalizers import on_collection

if sys.platform == "win32":
    _COMMIT, _RESERVE, _DECOMMIT, _NO_ACCESS, _READ_WRITE = 0x1000, 0x2000, 0x4000, 1, 4
    _system = ctypes.WinDLL("kernel32")
    _system.VirtualAlloc.argtypes, _system.VirtualAlloc.restype = (c_void_p, c_size_t, c_uint32, c_uint32), c_void_p
    _system.VirtualFree.argtypes = (c_void_p, c_size_t, c_uint32)

    def reserve(nbytes: int) -> int:
        return _system.VirtualAlloc(None, nbytes, _RESERVE, _NO_ACCESS) or 0

    def commit(address: int, nbytes: int) -> bool:
        return bool(_system.VirtualAlloc(address, nbytes, _COMMIT, _READ_WRITE))

    def decommit(address: int, nbytes: int) -> None:
        _system.VirtualFree(address, nbytes, _DECOMMIT)

    def may_be_touched(address: int, nbytes: int) -> bool:
        return True

    def map_file(file: BinaryIO) -> Any:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def evict(address: int, nbytes: int) -> None:
        _system.VirtualUnlock(c_void_p(address), c_size_t(nbytes))  # pages that are not locked leave the working set

    def trim_heap() -> None:
        pass

else:
    _FIXED, _ANONYMOUS = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _system = ctypes.CDLL(None, use_errno=True)
    _system.mmap.argtypes, _system.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t), c_ssize_t
    _system.mprotect.argtypes = _system.madvise.argtypes = (c_void_p, c_size_t, c_int)
    _system.munmap.argtypes = (c_void_p, c_size_t)

    def reserve(nbytes: int) -> int:
        """The start of a range in which any access faults, or 0."""
        return max(_system.mmap(None, nbytes, 0, _ANONYMOUS, -1, 0), 0)

    def commit(address: int, nbytes: int) -> bool:
        """Whether the range now holds zeros."""
        return _system.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE) == 0

    def decommit(address: int, nbytes: int) -> None:
        _system.mmap(address, nbytes, 0, _ANONYMOUS | _FIXED, -1, 0)

    def may_be_touched(address: int, nbytes: int) -> bool:
        """Whether a range may have been read or written since `commit`. Only Linux is known to count reads."""
        resident = (ctypes.c_ubyte * -(-nbytes // mmap.PAGESIZE))()
        if sys.platform != "linux" or _system.mincore(c_void_p(address), c_size_t(nbytes), resident):
            return True
        return any(flags & 1 for flags in resident)

    def map_file(file: BinaryIO) -> Any:
        """A read-only buffer of the whole file, which may then be closed."""
        nbytes = os.fstat(file.fileno()).st_size
        address = _system.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = (ctypes.c_char * nbytes).from_address(address)
        on_collection(memory, _system.munmap, [(address, nbytes)])
        return memoryview(memory).toreadonly()

    def evict(address: int, nbytes: int) -> None:
        """Take a part of a mapped file out of the process's memory until it is read again."""
        skew = address % mmap.PAGESIZE
        _system.madvise(address - skew, nbytes + skew, mmap.MADV_DONTNEED)

    def trim_heap() -> None:
        """Give freed memory back to the system, which glibc seldom does by itself."""
        if hasattr(_system, "malloc_trim"):
            _system.malloc_trim(0)
