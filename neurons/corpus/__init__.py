"""From files of text to a folder of shards: `gauntlet data prepare`."""
