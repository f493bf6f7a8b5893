"""Detection of duplicate images and augmentation families. Entry point: `detect_duplicates`."""
