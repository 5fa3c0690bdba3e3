"""The worker: one training loop over a torch engine or a JAX engine. Run it as `python -m tuning_sdk.training`."""
