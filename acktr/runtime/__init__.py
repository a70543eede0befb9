"""Processes, threads, files and TensorFlow's graphs. Nothing here knows of RL or of K-FAC."""
