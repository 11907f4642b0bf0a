"""HCCL for TensorFlow, under the names that scripts written for Ascend import."""
