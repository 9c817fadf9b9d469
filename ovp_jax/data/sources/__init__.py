"""One reader for each type of data source."""
