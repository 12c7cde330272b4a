"""The report of what was decided for each kernel: its data, its table and page, and the gates that judge it."""
