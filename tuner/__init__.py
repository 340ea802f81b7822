"""Compiles, checks, times and searches configs. Importing this package does not import torch."""
