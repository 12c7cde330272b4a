"""What the command line and the pytest plugin share in reading a gate's options."""

from __future__ import annotations

import argparse


def byte_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes, 0 or more")
    return int(text)
