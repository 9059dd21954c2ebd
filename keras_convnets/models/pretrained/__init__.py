"""Published weights. The only code that knows foreign formats."""
