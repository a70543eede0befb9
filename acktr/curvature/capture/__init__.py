"""Reads TensorFlow graphs: it finds the layers of a loss, and what each batch did at them."""
