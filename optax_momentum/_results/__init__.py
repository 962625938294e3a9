"""The dataset, the report and the pictures."""
