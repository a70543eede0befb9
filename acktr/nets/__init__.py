"""The parts that a policy's networks are built from."""
