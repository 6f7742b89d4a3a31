"""Address ranges with no memory behind them until it is asked for, which Python's `mmap` does not offer."""

import ctypes
import mmap
import sys
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p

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

else:
    _FIXED, _ANONYMOUS = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _system = ctypes.CDLL(None)
    _system.mmap.argtypes, _system.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t), c_ssize_t
    _system.mprotect.argtypes = (c_void_p, c_size_t, c_int)

    def reserve(nbytes: int) -> int:
        """The start of a range in which any access faults, or 0."""
        return max(_system.mmap(None, nbytes, 0, _ANONYMOUS, -1, 0), 0)

    def commit(address: int, nbytes: int) -> bool:
        """Whether the range now holds zeros."""
        return _system.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE) == 0

    def decommit(address: int, nbytes: int) -> None:
        _system.mmap(address, nbytes, 0, _ANONYMOUS | _FIXED, -1, 0)
