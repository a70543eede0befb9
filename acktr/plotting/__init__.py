"""Reads logs, ours and other trainers', and draws their curves."""
