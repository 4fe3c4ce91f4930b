"""A loop whose sites each stand for all steps.

A site's distribution may depend on any value of the step before. So all sites first travel
outwards through the handlers, which may give them values. Then the loop runs, and then they
travel back.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ppl import primitives, settings
from ppl.ambient import HANDLER_STACK
from ppl.common.messages import check_count
from ppl.compiler.run.recurrence import LONG_LOOP, Nest, recur
from ppl.compiler.torch_internals import modes_set_aside
from ppl.distributions.shapes import pad_rightmost
from ppl.distributions.steps import Steps, TimeAxis, varying_tensors
from ppl.ops.batching import all_at_once
from ppl.poutine.indep_messenger import StepFrame
from ppl.poutine.observations import as_observation, combine_masks
from ppl.poutine.runtime import Message, new_message, send_back, send_outwards
from ppl.series import chain
from ppl.series.body import Body, Stepped

Rows = dict[str, dict[str, Tensor]]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs ``carry, y = f(carry, x)`` for each row ``x`` of ``xs``; gives the last carry and all y.

    Each ``sample`` in ``f`` is one site, with time as its first dim. The carry, ``xs`` and ``y``
    are tensors or None, alone or in tuples, lists and dicts. ``f`` is not called once a step, so
    it must have no side effects.

    >>> ppl.scan(lambda total, x: (total + x, total), 0.0, torch.tensor([1.0, 2.0, 3.0]))
    (tensor(6.), tensor([0., 1., 3.]))

    :param length: the number of steps, if ``xs`` is None.
    :param reverse: goes from the last row to the first. Results keep the order of ``xs``.
    """
    inputs = Nest(torch.arange(xs.start, xs.stop, xs.step) if isinstance(xs, range) else xs)
    sizes = [len(x) if x.dim() else None for x in inputs.tensors] + [length] * (length is not None)
    if len(set(sizes)) != 1 or sizes[0] is None:
        raise ValueError(
            f"ppl.scan needs one number of steps, from the first dim of each tensor in xs or from "
            f"length=, but got the shapes {[tuple(x.shape) for x in inputs.tensors]} and "
            f"length={length}."
        )
    check_count("The length of a scan", sizes[0], 1)
    start = Nest(init)
    return _Scan(Body(f), start.holding(start.tensors), inputs, int(sizes[0]), reverse).run()


def _generator_state() -> bytes:
    with modes_set_aside():  # A recording must not take it for data.
        return torch.get_rng_state().numpy().tobytes()


class _Scan:
    def __init__(self, body: Body, init: Any, inputs: Nest, length: int, reverse: bool) -> None:
        self.body, self.init, self.length, self.reverse = body, init, length, reverse
        self.xs = inputs.holding(inputs.tensors)
        self.sites: dict[str, Message] = {}
        self.fns: dict[str, Steps] = {}
        self.rows: Rows = {}
        self._drawn: set[str] = set()

    def run(self) -> tuple[Any, Any]:
        first = self.explore(self.init, None)
        if not first.sites:

            def step(carry: Any, x: Any) -> tuple[Any, Any]:
                return self.body(carry, x, {})[:2]

            return recur(step, self.init, self.xs, self.length, self.reverse)[:2]
        self.time = TimeAxis(self._free_dim(first), self.length)
        stack = HANDLER_STACK.get()
        try:
            HANDLER_STACK.set(self.body.outer)
            return self._run_sites(first.sites)
        finally:
            HANDLER_STACK.set(stack)

    def explore(self, carry: Any, rows: Rows | None) -> Stepped:
        """The first step alone. Its values may be made up, so nothing is checked."""
        nest, at = Nest((self.xs, rows)), -1 if self.reverse else 0
        start = Nest(carry)
        x, row = nest.holding([x[at] for x in nest.tensors])
        with settings.suspend_validation():
            return self.body(start.holding([x.clone() for x in start.tensors]), x, row)

    def _free_dim(self, first: Stepped) -> int:
        taken = {frame.dim for frame in self.body.plates}
        for site in first.sites.values():
            shape, value = site["fn"].batch_shape, site["value"].shape
            taken |= {frame.dim for frame in site["cond_indep_stack"]}
            for sizes in (shape, value[: len(value) - len(site["fn"].event_shape)]):
                taken |= {dim for dim, size in enumerate(sizes, -len(sizes)) if size != 1}
        return max(dim for dim in range(-len(taken) - 1, 0) if dim not in taken)

    def _run_sites(self, first: dict[str, Message]) -> tuple[Any, Any]:
        reached = {name: self._announce(site, next(iter(first))) for name, site in first.items()}
        summed = chain.find(self)
        before = self._advance(summed.lagged_rows if summed else self.rows)
        if summed:
            summed.check(before)
        last, ys, found = self._evaluate(before)
        for name, site in self.sites.items():
            self._complete(site, found[name])
        if summed:
            summed.score()
        for name in first:
            if name not in self.sites:
                primitives.deterministic(name, found[name]["value"])
                continue
            site = self.sites[name]
            value = site["value"]
            send_back(site, reached[name])
            if site["value"] is not value and "intervention" not in site and not summed:
                # A handler that follows tensors has put its own copy in the value's place.
                self.rows[name] = {
                    "value": self.time.split(site["value"], self.fns[name].event_dim)
                }
                self.body.keeps_data.discard(name)
                last, ys, found = self._evaluate(self._advance(self.rows))
        return last, ys

    def _announce(self, step: Message, first_name: str) -> tuple[Any, ...]:
        """Shows a site to the handlers, and notes what they say of it."""
        name, body, fn = step["name"], self.body, Steps(step["fn"], self.time)
        body.is_observed[name], rank = step["is_observed"], step["value"].dim() - fn.event_dim
        if step["infer"].get("_deterministic") and rank < len(step["fn"].batch_shape):
            body.keeps_data.add(name)  # Its event includes the dims of plates, so it goes alone.
            return ()
        stand_in = None
        if step["is_observed"]:
            stand_in = self.time.join(
                step["value"].expand(self.length, *step["value"].shape), fn.event_dim
            )
        site = new_message("sample", name, fn, (), {}, stand_in, step["is_observed"], step["infer"])
        frame = StepFrame(f"{first_name}_step", self.time.dim, self.length, 0, self.length)
        site["cond_indep_stack"] = (frame, *step["cond_indep_stack"])
        reached = send_outwards(site)
        self.sites[name], self.fns[name], self.rows[name] = site, fn, {}
        body.is_observed[name] = site["is_observed"]
        if site["value"] is None and site["fn"] is not fn and not hasattr(site["fn"], "base_dist"):
            site["value"] = site["fn"]()  # A handler has chosen another distribution.
        if step["is_observed"] and not site["is_observed"] and fn.early_draws:
            site["value"] = None  # A replica of the data, which only the loop can draw.
        if (value := site["value"]) is not None and value is stand_in:
            body.keeps_data.add(name)
        elif value is not None and not any(value is draw for draw in fn.early_draws):
            self.rows[name] = self._given(site, value)
        if "intervention" in site:
            value = as_observation(name, site["intervention"], fn)
            self.rows[name]["intervention"] = self._given(site, value, is_whole=True)["value"]
        return reached

    def _given(self, site: Message, value: Tensor, is_whole: bool = False) -> dict[str, Tensor]:
        """The rows of a value. One that ends early is continued by draws, which is a forecast."""
        event_dim = len(site["fn"].event_shape)
        axis, known = self.time.dim - event_dim, site.pop("known", None)
        held = value.shape[axis] if value.dim() >= -axis else 1
        if self.reverse and known is not None and known.dim() >= -axis and known.shape[axis] > 1:
            raise ValueError(f"Site {site['name']!r} is in a reversed scan, which cannot forecast.")
        if held not in (1, self.length):
            if held > self.length or self.reverse or is_whole:
                raise ValueError(
                    f"Site {site['name']!r} was given a value of shape {tuple(value.shape)}, but "
                    f"its scan has {self.length} steps along dim {axis}."
                )
            steps = torch.arange(self.length, device=value.device)
            value, known = (
                value.index_select(axis, steps.clamp(max=held - 1)),
                pad_rightmost(steps < held, -axis - 1),
            )
            if site["is_observed"]:
                site["mask"] = combine_masks(
                    site["mask"], pad_rightmost(steps < held, -self.time.dim - 1)
                )
        given = {"value": value} | ({} if known is None else {"known": known})
        return {key: self.time.split(x, event_dim) for key, x in given.items()}

    def _advance(self, rows: Rows) -> Any:
        """The carry before each step. The sites that lacked values have them afterwards."""
        kept = self.body.keeps_data
        drawn = [
            n for n, row in rows.items() if n not in kept and ("known" in row or "value" not in row)
        ]

        def step(carry: Any, both: Any) -> tuple[Any, Any]:
            with settings.suspend_validation():
                carry, _, sites = self.body(carry, *both)
            return carry, {name: sites[name]["value"] for name in drawn}

        _, draws, before = recur(step, self.init, (self.xs, rows), self.length, self.reverse)
        self._drawn.update(draws)
        for name, value in draws.items():
            self.rows[name] = {key: x for key, x in rows[name].items() if key != "known"} | {
                "value": value
            }
        return before

    def _evaluate(self, before: Any) -> tuple[Any, Any, dict[str, dict[str, Any]]]:
        """Runs all steps from their carries. It gives each site's value, mask and scale as rows."""
        nest, steps, outputs = Nest((before, self.xs, self.rows)), list[Stepped](), list[Nest]()

        def step(tensors: list[Tensor], is_batched: bool) -> list[Tensor]:
            carry, x, rows = nest.holding(tensors)
            start = Nest(carry)
            steps.append(
                done := self.body(start.holding([x.clone() for x in start.tensors]), x, rows)
            )
            sites = {
                name: {
                    key: site[key]
                    for key in ("value", "mask", "scale")
                    if isinstance(site[key], Tensor)
                }
                | {"fn": varying_tensors(site["fn"]) if is_batched else None}
                for name, site in done.sites.items()
            }
            outputs[:] = [Nest((done.carry, done.y, sites))]
            return outputs[0].tensors

        stacked = None
        if self.length >= LONG_LOOP:
            with suppress(RuntimeError):
                stacked = all_at_once(lambda row: step(row, True), nest.tensors, self.length, False)
        if stacked is None:
            stacked = self._one_by_one(lambda row: step(row, False), nest.tensors, steps)
        carries, ys, found = outputs[0].holding(stacked)
        for name, fn in self.fns.items():
            fn.resolve([each.sites[name]["fn"] for each in steps], found[name].pop("fn"))
            found[name] = {key: steps[0].sites[name][key] for key in ("mask", "scale")} | found[
                name
            ]
        last = Nest(carries)
        return last.holding([x[0 if self.reverse else -1] for x in last.tensors]), ys, found

    def _one_by_one(
        self, step: Callable[..., list[Tensor]], tensors: list[Tensor], steps: list[Stepped]
    ) -> list[Tensor]:
        steps.clear()
        state, columns = _generator_state(), [x.unbind() for x in tensors]
        results = [step([column[t] for column in columns]) for t in range(self.length)]
        if state != _generator_state():
            raise ValueError(
                "The body of a scan with sites draws random numbers outside them, as dropout does. "
                "Draw them with ppl.sample, or before the scan and pass them in xs."
            )
        return [torch.stack(torch.broadcast_tensors(*each)) for each in zip(*results, strict=True)]

    def _complete(self, site: Message, found: dict[str, Any]) -> None:
        name, time = site["name"], self.time
        value = time.join(found["value"], self.fns[name].event_dim)
        is_given = site["value"] is not None and name not in self.body.keeps_data
        if site["infer"].get("was_observed"):
            site["infer"].pop("obs", None)  # It is only that of the first step.
        if not (is_given and "_enumerate_dim" in site["infer"]):
            is_same = is_given and site["value"].shape == value.shape and name not in self._drawn
            site["value"] = site["value"] if is_same else value
        own_mask, own_scale = (
            time.join(x) if isinstance(x, Tensor) else x for x in (found["mask"], found["scale"])
        )
        site.update(
            mask=combine_masks(own_mask, site["mask"]), scale=own_scale * site["scale"], done=True
        )
