"""Parameters, execution through papermill, and reuse of results. Never imports torch."""
