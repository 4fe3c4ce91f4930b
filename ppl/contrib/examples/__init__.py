"""What Pyro's example scripts import."""
