"""Local web servers. `server` and `guards` know nothing of what is served."""
