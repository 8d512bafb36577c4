"""`capture view`: the report's page, served, with any record on demand."""
