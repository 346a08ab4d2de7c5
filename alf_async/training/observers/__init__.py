"""What a run does besides learning, one observer for each job."""
