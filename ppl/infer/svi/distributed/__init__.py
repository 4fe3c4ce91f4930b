"""SVI on several processes, each with a shard of the data."""
