"""What a fit records beyond its posterior."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ppl.infer.posterior.storage import PosteriorRecord
from ppl.workflow.diagnosis import Diagnosis
from ppl.workflow.training import Schedule

NUTS_BUDGET = 60.0


@dataclass(kw_only=True)
class Record(PosteriorRecord):
    """Files hold these fields by name, so a new one needs a default."""

    schedule: Schedule
    losses: Tensor
    given: list[str]  # Which of guide, optim and loss the user passed.
    diagnosis: Diagnosis | None = None
    training: dict[str, Any] = field(default_factory=dict)  # What only resuming needs.
    method: str = "svi"  # What was asked for. The draws are from NUTS if there are chains.
    nuts_budget: float = NUTS_BUDGET
    nuts_length: int = 1  # Of the latest chains, as a multiple of the usual.
    chains_mixed: bool = False
    sequel: str = ""  # What came after SVI, and why.

    @classmethod
    def from_file(cls, data: dict[str, Any]) -> "Record":
        schedule, diagnosis = Schedule(**data["schedule"]), Diagnosis(**data["diagnosis"])
        fields: dict[str, Any] = data | {"schedule": schedule, "diagnosis": diagnosis}
        return cls(**fields)
