"""The Hamiltonian sampler, written once as native code for every model."""
