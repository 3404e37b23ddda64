"""Writes captures from a training loop."""

from .api import Recording, record

__all__ = ["Recording", "record"]
