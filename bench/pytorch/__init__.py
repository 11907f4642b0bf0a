"""The ranks of the runs from PyTorch. Their contenders share one job, and take turns in it."""
