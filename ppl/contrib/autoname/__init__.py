"""Ways to give sites distinct names without writing each one out."""

from ppl.contrib.autoname import named
from ppl.contrib.autoname.scoping import name_count, scope

__all__ = ["name_count", "named", "scope"]
