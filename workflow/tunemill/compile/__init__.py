"""The compile stage: a Relax program and a database become a bundle."""
