"""When compiling pays. It goes by counts and never by the clock, so that a fit can be repeated."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ppl.compiler.state.origins import Trust

#: What one attempt to compile costs, in eager calls. A call that has come so often is compiled.
COST = 200
_CAUTION = 4  # The further repeats needed for each unit of cost that has not been repaid.
_LOOK = 5  # What a snapshot costs.
_TOLERATED = 0.02  # The share of the time of eager calls that may go into trying.
_MAX_SIGNATURES = 1024
# Once so many calls in a row have been eager, only one in a stride is examined and stands for all.
_PATIENCE, _STRIDE = 32, 7


class Request(NamedTuple):
    """What the caller says about a call."""

    trust: Trust
    strict: bool = False  # Whether to raise rather than run eagerly.
    foreseen: int = 0  # How many such calls, this one included, are about to come.
    is_certain: bool = True  # If not, some of those may have other shapes.

    @property
    def is_casual(self) -> bool:
        """Whether the policy may pass over the call."""
        return not (self.strict or self.foreseen)


ASKED, STRICT = Request(Trust.ASKED), Request(Trust.ASKED, strict=True)


@dataclass
class Policy:
    """Counts calls by their *signature*: the shapes and scalars among their arguments.

    It is plain data, so that a checkpoint can hold it.
    """

    grace: int = 1  # How many programs may stand unrepaid when a caller asks for another.
    lead: int = 0  # The calls that found a program, less those that found none.
    streak: int = 0  # The eager calls since the last native one.
    debt: float = 0.0  # The cost of attempts that native calls have not yet saved.
    churn: float = 0.0  # The same for snapshots.
    repeats: dict[str, int] = field(default_factory=dict)  # Calls without a program.
    built: dict[str, int] = field(default_factory=dict)  # Programs.

    def note_native(self, calls: int) -> None:
        self.debt, self.churn = max(self.debt - calls, 0), max(self.churn - calls, 0)
        self.lead, self.streak = min(self.lead + calls, COST), 0

    def passes_over(self) -> bool:
        """Whether to make the next call eagerly without a look at it."""
        is_skipped = self.streak >= _PATIENCE and self.streak % _STRIDE > 0
        self.streak += is_skipped
        return is_skipped

    def note_eager(self, signature: str, is_sampled: bool) -> None:
        calls = _STRIDE if is_sampled and self.streak >= _PATIENCE else 1
        self.debt, self.churn = (max(x - _TOLERATED * calls, 0) for x in (self.debt, self.churn))
        self.lead, self.streak = max(self.lead - calls, -COST), self.streak + 1
        if len(self.repeats) >= _MAX_SIGNATURES and signature not in self.repeats:
            self.repeats = {key: count // 2 for key, count in self.repeats.items() if count > 1}
        self.repeats[signature] = self.repeats.get(signature, 0) + calls

    def note_attempt(self, signature: str) -> None:
        """Past the grace, each attempt that is not repaid doubles the wait for the next."""
        self.debt += COST + max(self.debt - self.grace * COST, 0)
        self.repeats.pop(signature, None)

    def note_program(self, signature: str) -> None:
        self.note_attempt(signature)
        self.lead, self.streak = self.lead - 1, 0
        self.built[signature] = self.built.get(signature, 0) + 1

    def note_change(self, signature: str) -> None:
        """Python state has changed, and must now stay as it is for a while."""
        self.repeats[signature] = min(self.repeats.get(signature, 0), COST // 2)

    def is_ripe(self, signature: str, request: Request) -> bool:
        """Whether to compile a call now."""
        repeats = self.repeats.get(signature, 0)
        is_free = not self.debt or (self.lead >= 0 and self.debt <= self.grace * COST)
        if is_free and (request.trust is Trust.ASKED or repeats + request.foreseen >= COST):
            return True
        certain = repeats + request.foreseen * request.is_certain
        return request.strict or certain >= COST + _CAUTION * self.debt

    def is_worth_watching(self, signature: str) -> bool:
        """Whether a call has come often enough for its Python state to matter."""
        return signature in self.built or self.repeats.get(signature, 0) >= COST // 2

    def afford_snapshot(self) -> bool:
        """Pays for one, unless too many have been taken of late."""
        can_pay = self.churn <= _LOOK * (self.grace + 2)
        self.churn += _LOOK * can_pay
        return can_pay
