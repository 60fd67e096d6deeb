"""Where the time goes: each kernel timed inside its running model, or alone."""
