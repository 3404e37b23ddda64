"""Everything that the package knows about a framework, in one module for each.

`interface.Adapter` is what such a module supplies, and `gradparity.registry` lists them. No other package imports one.
"""

from ..registry import registered
from .interface import Adapter

__all__ = ["Adapter", "registered"]
