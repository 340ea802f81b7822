"""Users' own kernels under tiletune's `autotune`, beside `triton.autotune`."""
