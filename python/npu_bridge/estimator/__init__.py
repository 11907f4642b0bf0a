"""Starting, stopping and training in TensorFlow 1 graphs."""
