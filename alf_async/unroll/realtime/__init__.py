"""The clock, shared memory and the watchdog. Nothing here knows of RL or torch."""
