"""The launches of a kernel that runs in parts, lest a driver's watchdog end it."""

from ctypes import Structure, addressof, c_size_t

_Pair = c_size_t * 2


class Part(Structure):
    """Its first dimension is a range of work-items. The offset in its second tells the kernel which leg this is."""

    _fields_ = (("offset", _Pair), ("items", _Pair), ("group", _Pair))

    @property
    def range(self) -> tuple[int, ...]:
        """As a launch takes it. The part must outlive the call."""
        return 2, addressof(self.offset), addressof(self.items), addressof(self.group)


def cut(groups: int, most_groups: int, legs: int, group_size: int) -> list[Part]:
    return [
        Part((first * group_size, leg), (min(most_groups, groups - first) * group_size, 1), (group_size, 1))
        for leg in range(legs)
        for first in range(0, groups, most_groups)
    ]
