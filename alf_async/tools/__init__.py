"""What the commands other than `train` do. The commands themselves hold only flags and wiring."""
