"""Layer 4. Reading results: the dataset, report, pictures and files. Nothing here trains."""
