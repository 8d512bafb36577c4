"""Plain data that every other package shares: records, statistics, options and errors."""
