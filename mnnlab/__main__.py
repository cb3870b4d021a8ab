"""Entry point of `python -m mnnlab`."""

from mnnlab.cli import program

raise SystemExit(program())
