"""`acktr tune`: searches for settings with Optuna, and checks the best on fresh seeds."""
