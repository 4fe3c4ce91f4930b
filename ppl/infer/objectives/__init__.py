"""Objectives other than the ELBO and its bounds on one importance weight."""
