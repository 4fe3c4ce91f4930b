"""``ppl.fit`` and its result."""

from ppl.infer.posterior.summary import Comparison, Table
from ppl.workflow.diagnosis import Diagnosis
from ppl.workflow.fitting import fit, load
from ppl.workflow.render import render_model
from ppl.workflow.result import Fit

__all__ = ["Comparison", "Diagnosis", "Fit", "Table", "fit", "load", "render_model"]
