"""The commands that need Python. Each imports the server only once its flags are read."""
