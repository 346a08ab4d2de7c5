"""Runs a recorded policy in one call of native code. It needs Numba, of the extra `fast`."""
