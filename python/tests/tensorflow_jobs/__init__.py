"""What the ranks of the TensorFlow tests run."""
