"""One group-stratified splitter, and the folds, samples and export splits built on it."""
