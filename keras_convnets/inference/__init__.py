"""Running trained models: rewrites, test protocols, prediction and explanation."""
