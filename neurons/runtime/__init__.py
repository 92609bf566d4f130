"""One node as an operator runs it: settings, checks, real time, state on disk, logs and metrics."""
