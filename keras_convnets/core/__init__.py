"""Records, errors, files and the console, which every other package uses."""
