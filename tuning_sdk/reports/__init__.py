"""What people are shown of plans, jobs and sweeps: the same sections in a terminal, a notebook and an HTML file."""
