"""A model as a log density of one unconstrained vector, and where to start on it."""
