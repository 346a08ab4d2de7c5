"""Clock, shared memory and process supervision. Nothing here knows of RL or torch."""
