"""The benchmark behind `cargo xtask bench`."""
