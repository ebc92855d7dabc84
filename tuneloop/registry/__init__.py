"""MLflow: runs, versions, verdicts, and the model that services load."""
