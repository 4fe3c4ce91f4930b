"""Loops over time whose body is compiled once: ``ppl.scan`` and ``ppl.odeint``."""
