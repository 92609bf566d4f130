"""What a subnet's owner does: from run.toml to a published run, and amending it."""
