"""How to train: the recipe's keys, the built-in TOML files, and loading them."""
