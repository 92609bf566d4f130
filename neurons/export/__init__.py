"""What a run has trained: reaching the model of any step, exporting it and evaluating it."""
