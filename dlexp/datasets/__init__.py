"""The built-in datasets, such as `dataset=images`. Most pair a format with field decoders."""
