"""The public functions, and opening whatever a user passes to them."""
