import os

os.environ.update(HCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
# Before PyTorch is imported. A process that has used OpenMP's threads cannot fork ranks.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
