"""The KFP pipeline: its source, and the compiled YAML that both back ends run."""
