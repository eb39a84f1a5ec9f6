"""Private federated class-incremental learning."""
