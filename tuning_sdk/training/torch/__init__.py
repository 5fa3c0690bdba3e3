"""The engine for CPUs and GPUs."""
