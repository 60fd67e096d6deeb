"""What joins the stages into a run: the jobs, what makes each stale, and their supervision."""
