"""The report, tables and figures of a finished study."""
