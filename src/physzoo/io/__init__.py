"""Files: safe writes, the saved format, and the one loader."""
