"""Which module holds each stored parameter and buffer."""

import gc
import warnings
import weakref

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ppl.params.contents import Contents, StoredParam, check_fit, check_shape, overwrite
from ppl.params.declarations import DECLARED
from ppl.params.state import same_constraint
from ppl.util import user_stacklevel


class ModuleRegistry:
    """The part of a store that ``ppl.module`` and ``PyroModule`` talk to."""

    @property
    def _contents(self) -> Contents:
        raise NotImplementedError

    def adopt(
        self,
        name: str,
        leaf: Tensor,
        owner: nn.Module,
        constraint: Constraint = constraints.real,
        *,
        share: bool = True,
    ) -> Tensor:
        """Registers a module's own unconstrained ``leaf``, and returns the one it should use.

        A value that the store already has, from a checkpoint say, is copied into ``leaf``. If
        another module holds the name, this warns. With ``share`` it returns that module's leaf,
        and a module that is gone simply bequeaths its value; without, the name passes to ``leaf``.
        """
        if (declared := DECLARED.get()) is not None:
            declared.add(name)
        contents = self._contents
        entry = contents.entries.get(name)
        if entry is not None and entry.leaf is leaf:
            if entry.owner is not None and entry.owner() is not None:
                return leaf
        elif entry is not None:
            if entry.owner is not None and entry.owner() is owner:  # It has a new parameter.
                contents.put(name, entry._replace(leaf=leaf, constraint=constraint))
                return leaf
            taken = _has_live_owner(entry) if share else entry.owner is not None
            if share or not taken:
                what = f"Parameter {name!r} of {type(owner).__name__}"
                check_fit(what, StoredParam(leaf, constraint), entry)
            if taken:
                outcome = (
                    "both now share the first one's values" if share else "it replaces the first"
                )
                warnings.warn(
                    f"Parameter {name!r} belongs to another module or guide, and a second "
                    f"{type(owner).__name__} declares it: {outcome}. Give the modules different "
                    "names or one parent, or call ppl.clear_param_store() between unrelated fits.",
                    stacklevel=user_stacklevel(),
                )
                if share:
                    return entry.leaf
            else:
                overwrite(leaf, entry.leaf)
        contents.put(name, StoredParam(leaf, constraint, weakref.ref(owner)))
        return leaf

    def preview(self, name: str, leaf: Tensor, constraint: Constraint) -> None:
        """Shows ``leaf`` the value that :meth:`adopt` will give it, without taking the name."""
        entry = self._contents.entries.get(name)
        if (
            entry is not None
            and (entry.owner is None or entry.owner() is None)
            and entry.leaf is not leaf
            and entry.leaf.shape == leaf.shape
            and same_constraint(constraint, entry.constraint)
            and not torch.equal(entry.leaf.to(leaf), leaf)  # A write spoils a pending backward.
        ):
            overwrite(leaf, entry.leaf)

    def adopt_buffer(self, name: str, owner: nn.Module, key: str) -> None:
        """Includes a module's buffer in the state, and gives it any value loaded earlier."""
        contents, buffer = self._contents, owner._buffers[key]
        known = contents.buffers.get(name)
        if known is not None and known[0]() is not None:
            return
        if buffer is None or key in owner._non_persistent_buffers_set:
            return
        if name in contents.loaded_buffers:
            check_shape(f"Buffer {name!r}", buffer, contents.loaded_buffers[name])
            overwrite(buffer, contents.loaded_buffers.pop(name))
        contents.buffers[name] = weakref.ref(owner), key

    def release_buffers(self, prefix: str) -> None:
        """Leaves out of the state the buffers of the modules under a dotted ``prefix``."""
        buffers = self._contents.buffers
        for name in [name for name in buffers if name.replace("$$$", ".").startswith(prefix)]:
            del buffers[name]

    def owners(self) -> dict[str, nn.Module]:
        """The module that holds each parameter, for those that have one."""
        found = ((name, x.owner()) for name, x in self._contents.entries.items() if x.owner)
        return {name: owner for name, owner in found if owner is not None}

    def is_unclaimed(self, name: str) -> bool:
        """Whether ``name`` has a value, such as a loaded one, that no module has taken yet."""
        entry = self._contents.entries.get(name)
        return entry is not None and entry.owner is None


def _has_live_owner(entry: StoredParam) -> bool:
    if entry.owner is None or entry.owner() is None:
        return False
    gc.collect()  # A discarded module may linger in a reference cycle.
    return entry.owner() is not None
