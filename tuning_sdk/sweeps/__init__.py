"""Many trials from one call. This file imports nothing, because the workers in the package run in a bare image."""
