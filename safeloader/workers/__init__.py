"""Worker processes: starting them, talking to them and watching over them."""
