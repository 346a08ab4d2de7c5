"""A command's process and its terminal: signals, streams, and what is printed."""
