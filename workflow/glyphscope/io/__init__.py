"""Input handling: files, archives, data formats, labels, presets and corrections."""
