"""Everything that the package knows about a framework, in one module for each.

`interface.Adapter` is what such a module supplies, and `registry` lists them. The other packages reach a framework
only through those two.
"""

from .interface import Adapter
from .registry import registered

__all__ = ["Adapter", "registered"]
