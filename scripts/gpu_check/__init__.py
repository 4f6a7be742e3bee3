"""The code of `gpu-check`. Only `peer.py` imports anything from outside Python's standard library."""

from pathlib import Path

# The folder that holds the `gpu-check` script. In an unpacked bundle it also holds the binary and the test data.
HOME = Path(__file__).resolve().parents[1]
MIB = 1 << 20


class Failure(Exception):
    """Ends a part, which then counts as failed."""


class Unavailable(Exception):
    """Ends a part that this machine lacks something for. The part then counts as incomplete."""
