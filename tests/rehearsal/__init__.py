"""A stand-in for Vertex AI on loopback. The `rehearsal` fixture in fixtures.py starts it."""
