"""Other people's formats: LeRobot and Minari datasets, read as rows and written from a run's experience."""
