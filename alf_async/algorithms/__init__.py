"""The built-in algorithms, and the base classes for your own."""
