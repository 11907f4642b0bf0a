"""Scripts import this to swap TensorFlow's dropout for Ascend's. On a CPU, TensorFlow's stays."""
