"""The data that every layer shares: steps, their layout in memory, transitions and errors."""
