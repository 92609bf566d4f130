"""The model and its data: building, training, measuring and saving it."""
