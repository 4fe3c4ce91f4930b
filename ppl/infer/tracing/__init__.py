"""Runs models and guides under handlers, checks their sites, and scores them."""
