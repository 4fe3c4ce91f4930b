"""Turns the sites of enumerated runs into factors over discrete variables.

A parallel site is a variable that owns a tensor dim. A sequential site is a variable too: the
program runs once for each of its values, and a hidden two-state *gate* variable says whether a
branch is the one taken. The sites of a branch count only while their gate is open.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.distributions import MaskedDistribution
from ppl.infer.tracing.branching import BRANCH, UNSEEN, Branch
from ppl.infer.tracing.checks import refuse_stray_dim
from ppl.infer.tracing.runner import Run
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import batch_shape_of, declares_shape, plates_of, split_mask
from ppl.ops.factors import Factor, PlateDim, Variable, align, check_table_size, listing, scope
from ppl.poutine.enum_messenger import CHAIN, LAYOUT, DimMeanings, place_on_dim, support_of
from ppl.poutine.runtime import Message


class SiteInBranch(NamedTuple):
    """A site in one branch."""

    site: Message
    plates: frozenset[PlateDim]
    dims: dict[int, Variable]  # What each enumeration dim of the site's tensors stands for.
    variable: Variable | None  # The site's own, if it is enumerated.
    gate: Variable | None
    parents: tuple[Variable, ...]  # All that its density may vary with, the gate included.
    choices: tuple[Variable, ...]  # The sequential sites that lead to the branch.
    run: Run


class EnumGraph:
    """The distinct sites of all branches of a guide and a model, with their variables."""

    def __init__(self, runs: Iterable[Run], nesting: int) -> None:
        self.nesting = nesting
        self.guide: list[SiteInBranch] = []
        self.model: list[SiteInBranch] = []
        #: The law of each gate, given the gate above it and the site that branches.
        self.gates: dict[Variable, Factor] = {}
        #: The variables of the model alone, which are summed out inside the logarithm.
        self.summed: set[Variable] = set()
        self._count = 0
        self._nodes: dict[tuple[bool, str, Branch], SiteInBranch] = {}
        self._branches: dict[Branch, Variable] = {}
        for run in runs:
            named: dict[str, Variable] = {}
            for site in run.guide.values():
                self._add(site, run, named, in_model=False)
            for site in run.model.values():
                self._add(site, run, named, in_model=True)

    def pack(self, node: SiteInBranch, tensor: Tensor, closed: float = 0.0) -> Factor:
        """Names the enumeration dims of ``tensor``. A closed gate makes entries ``closed``."""
        factor = self.name_dims(node, tensor)
        if node.gate is None:
            return factor
        variables = tuple(sorted({*factor.variables, node.gate}))
        is_open = self._indicator(node.gate, 1, tensor.device)
        table = torch.where(align(is_open, variables), align(factor, variables), closed)
        return Factor(table, variables, node.plates)

    def name_dims(self, node: SiteInBranch, tensor: Tensor) -> Factor:
        """Like :meth:`pack`, without the gate."""
        shape, nesting = tensor.shape, self.nesting
        found = {
            node.dims[dim]: dim
            for dim in range(-len(shape), -nesting)
            if shape[dim] != 1 or (node.variable and node.dims.get(dim) is node.variable)
        }
        if outside := [variable for variable in found if not variable.plates <= node.plates]:
            plates = frozenset[PlateDim]().union(*(v.plates for v in outside)) - node.plates
            raise ValueError(
                f"Site {node.site['name']!r} depends on enumerated site {listing(outside)} but "
                f"lies outside its plate {listing(plates)}. Move it into the plate, or make the "
                "plate sequential, which takes exponential time."
            )
        variables = tuple(sorted(found))
        plate_shape = shape[max(len(shape) - nesting, 0) :]
        if list(found) != list(variables):
            dims = [found[variable] for variable in variables]
            tensor = tensor.movedim(dims, list(range(len(dims))))
        packed = (*(variable.size for variable in variables), *plate_shape)
        table = tensor if tensor.shape == packed else tensor.reshape(packed)
        return Factor(table, variables, node.plates)

    def own_log_prob(self, node: SiteInBranch, in_model: bool) -> Tensor:
        """Returns the log probability of each value of an enumerated site.

        A mask does not change the law of the values, just as it does not change a draw.
        """
        site, variable = node.site, node.variable
        assert variable is not None
        if site["infer"].get("num_samples"):
            return torch.full_like(log_density(site), -math.log(variable.size))
        log_prob = log_density({**site, "fn": split_mask(site)[0], "mask": None})
        if in_model and isinstance(site["fn"], MaskedDistribution):
            # In a model, .mask() makes a prior flat; here it is flat and sums to one.
            mask = torch.as_tensor(split_mask({**site, "mask": None})[1], device=log_prob.device)
            return torch.where(mask, log_prob, -math.log(variable.size))
        return log_prob

    def conditional(self, node: SiteInBranch, log_prob: Tensor) -> Factor:
        """Packs :meth:`own_log_prob`, so that it sums to one behind a closed gate too."""
        assert node.variable is not None
        return self.pack(node, log_prob, closed=-math.log(node.variable.size))

    def _add(self, site: Message, run: Run, named: dict[str, Variable], in_model: bool) -> None:
        name, infer = site["name"], site["infer"]
        if CHAIN in infer and not in_model:
            raise NotImplementedError(
                f"Guide site {name!r} is a chain in a scan, which only a model can enumerate. "
                "Leave it out of the guide."
            )
        branch: Branch = infer.get(BRANCH, ())
        node = self._nodes.get((in_model, name, branch))
        if node is None:
            node = self._nodes[in_model, name, branch] = self._node(site, run, named, in_model)
            (self.model if in_model else self.guide).append(node)
        elif node.variable is None:
            _check_same_in_branches(node.site, site)
        if node.variable is not None:
            named[name] = node.variable

    def _node(
        self, site: Message, run: Run, named: dict[str, Variable], in_model: bool
    ) -> SiteInBranch:
        name, infer, plates = site["name"], site["infer"], plates_of(site)
        branch: Branch = infer.get(BRANCH, ())
        gate = self._gate(branch, named, site)
        layout = infer.get(LAYOUT) or DimMeanings({})
        dims = {
            dim: named[owner]
            for dim, owner in layout.visible.items()
            if owner != name or name in named
        }
        variable = None
        if name not in named and (layout.own_dim is not None or name in run.sequential):
            own_dim = layout.own_dim
            if own_dim is None:  # Score all of its values at once, on a dim that is free.
                own_dim = min([-self.nesting, -len(batch_shape_of(site)), *dims]) - 1
                infer = {**infer, LAYOUT: DimMeanings({**layout.visible, own_dim: name}, own_dim)}
                site = {**site, "value": place_on_dim(support_of(site), own_dim), "infer": infer}
            size = batch_shape_of(site)[own_dim]
            variable = dims[own_dim] = self._variable(name, size, plates, in_model)
        shape = batch_shape_of(site)
        used = [variable for dim, variable in dims.items() if -dim <= len(shape) and shape[dim] > 1]
        for dim, owner in dims.items():
            if -dim <= len(shape) and shape[dim] not in (1, owner.size):
                refuse_stray_dim(site, dim)
        check_table_size(used, math.prod(shape[max(len(shape) - self.nesting, 0) :]))
        if not declares_shape(site["fn"]):
            used = list(dims.values())
        parents = (*used, gate) if gate else tuple(used)
        choices = tuple(named[choice] for choice, _ in branch)
        return SiteInBranch(site, plates, dims, variable, gate, parents, choices, run)

    def _variable(
        self, name: str, size: int, plates: frozenset[PlateDim], summed: bool
    ) -> Variable:
        variable = Variable(self._count, name, size, plates)
        self._count += 1
        if summed:
            self.summed.add(variable)
        return variable

    def _gate(self, branch: Branch, named: dict[str, Variable], site: Message) -> Variable | None:
        if not branch:
            return None
        if branch not in self._branches:
            name, index = branch[-1]
            choice, above = named[name], self._gate(branch[:-1], named, site)
            value = site["value"]
            conditions = [self._indicator(choice, index, value.device)]
            conditions += [self._indicator(above, 1, value.device)] if above else []
            plates = choice.plates | above.plates if above else choice.plates
            gate = self._variable(name, 2, plates, choice in self.summed)
            is_open = self._indicator(gate, 1, value.device)
            variables = scope([*conditions, is_open])
            taken = align(conditions[0], variables) & align(conditions[-1], variables)
            table = (taken == align(is_open, variables)).to(torch.get_default_dtype()).log()
            self.gates[gate] = Factor(table, variables, plates)
            self._branches[branch] = gate
        return self._branches[branch]

    def _indicator(self, variable: Variable, index: int, device: torch.device) -> Factor:
        table = torch.arange(variable.size, device=device) == index
        return Factor(table.view(-1, *[1] * self.nesting), (variable,), variable.plates)


def _check_same_in_branches(first: Message, again: Message) -> None:
    """A plate's entries all take the same value in a run, so only the plate may depend on them."""
    if hidden := again["infer"].get(UNSEEN):
        with torch.no_grad():
            before, now = log_density(first), log_density(again)
        if before.shape != now.shape or not before.isclose(now, equal_nan=True).all():
            raise ValueError(
                f"Site {first['name']!r} depends on sequentially enumerated sites {hidden} but "
                "lies outside their plate. Move it into the plate, or make the plate sequential."
            )
