"""`tune`: searching for a recipe's best settings."""
