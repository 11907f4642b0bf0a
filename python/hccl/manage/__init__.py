"""The groups that TensorFlow ops run in."""
