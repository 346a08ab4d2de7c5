"""The live page. It only reads a run's folder, and makes the same requests as the control command."""
