"""Real packages on Gloo and under `HCCL_REPLACE_GLOO`, for `cargo xtask packages`."""
