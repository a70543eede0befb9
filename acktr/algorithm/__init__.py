"""ACKTR's update: advantages, losses, critics and their natural-gradient steps. Start at on_policy.py."""
