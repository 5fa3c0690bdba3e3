"""The places where a job can run. Each submits, observes, cancels and lists; `TuningJob` does the rest."""
