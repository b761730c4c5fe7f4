"""Making file permissions bind a command, also where the tests run as root."""

import ctypes

_CAPABILITY_VERSION_3, _PR_SET_NO_NEW_PRIVS = 0x20080522, 38


def drop_capabilities():
    libc = ctypes.CDLL(None)
    assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()) == 0
    assert libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0  # or an exec would give them back
