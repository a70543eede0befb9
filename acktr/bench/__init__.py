"""`acktr bench`: runs a suite of tasks, and reports its scores beside the published ones."""
