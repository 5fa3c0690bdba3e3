"""What the client and the worker share: pipeline parameters, and the job folder with its records."""
