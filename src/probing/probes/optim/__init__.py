"""The batched L-BFGS solver, its losses and the search over C."""
