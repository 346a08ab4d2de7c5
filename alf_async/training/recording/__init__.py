"""Records episodes: the env's process hands frames and steps to a writer process."""
