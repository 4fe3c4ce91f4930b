"""``ppl.fit`` and its result."""

from ppl.workflow.diagnosis import Diagnosis
from ppl.workflow.fitting import fit, load
from ppl.workflow.render import render_model
from ppl.workflow.result import Fit
from ppl.workflow.summary import Comparison, Table

__all__ = ["Comparison", "Diagnosis", "Fit", "Table", "fit", "load", "render_model"]
