"""A subnet of real processes on this machine, with a real S3 server."""
