"""Hints on how to fuse the AllReduces of gradients in TensorFlow."""
