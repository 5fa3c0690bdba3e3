"""Running a model on this machine: generating, scoring and exporting. Most modules here import torch."""
