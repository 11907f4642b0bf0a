"""HCCL for TensorFlow 2 and Keras, under the names that scripts written for Ascend import."""

from . import distribute, ops, train
from ._device import global_options, keep_dtype_scope, open, set_npu_loop_size

__all__ = [
    "distribute",
    "global_options",
    "keep_dtype_scope",
    "open",
    "ops",
    "set_npu_loop_size",
    "train",
]
