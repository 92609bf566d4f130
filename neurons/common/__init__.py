"""What every layer uses: errors, log events, files, signals and background work."""
