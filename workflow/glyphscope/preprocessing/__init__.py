"""Conversion of decoded images to normalised bitmaps. Foreground is high, on 0..255."""
