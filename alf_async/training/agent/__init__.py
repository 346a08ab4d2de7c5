"""An algorithm with its transformers, and the ways in which it is built and filled from other runs."""
