"""Reads files of text, and turns them into shards of tokens: `gauntlet data prepare`."""
